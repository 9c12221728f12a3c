"""The settings of a run, in typed sections, and the rules by which later runs inherit them."""
