"""The settings of a run, in typed sections, and the rules by which later runs inherit them."""

from meshrun.settings.fields import PREFIX, Section
from meshrun.settings.origin import CHOSEN, Origin, Source
from meshrun.settings.request import Request
from meshrun.settings.sections import FIELDS, RATE, TRAIN_FILE, Settings
from meshrun.settings.statements import Assignment, Import, Macro, Reference, Statements
