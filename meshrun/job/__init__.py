"""A job: the plain data that preparing hands to running."""

from meshrun.job.spec import Job, Program, ProgramKind, ProgramRequest, Search, Variable
