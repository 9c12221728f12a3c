"""Runs an estimator command, then prints the variables that its step may write before it reads.

TensorFlow runs ops in any order that their edges allow, so only the graph can rule a race out.
With --unmended first, the graph is Mesh-TF's own.
"""

import contextlib
import json
import sys
from collections import defaultdict

from meshrun.cli.main import main
from meshrun.commands.estimator.hooks import TraceHook
from meshrun.libraries import compat


def needed_by(op):
    found, waiting = set(), [op]
    while waiting:
        op = waiting.pop()
        new = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - found
        found |= new
        waiting += new
    return found


def variable_of(op):
    while op.type != "VarHandleOp":  # A loop receives it through further ops.
        op = op.inputs[0].op
    return op.name


def racing_variables(train_op):
    reads, writes = defaultdict(set), []
    for op in needed_by(train_op):
        if op.type in ("ReadVariableOp", "ResourceGather"):
            reads[variable_of(op)].add(op)
        elif op.type.startswith("Assign") and op.type.endswith("VariableOp"):
            writes.append(op)
    assert writes
    return {
        variable_of(write)
        for write in writes
        for read in reads[variable_of(write)] - needed_by(write)
        if write not in needed_by(read)
    }


if __name__ == "__main__":
    arguments, steps, before_run = sys.argv[1:], [], TraceHook.before_run
    if arguments[0] == "--unmended":
        arguments, compat.reads_before_writes = arguments[1:], contextlib.nullcontext

    def note_step(hook, run_context):
        steps.append(run_context.original_args.fetches[0])
        return before_run(hook, run_context)

    TraceHook.before_run = note_step
    assert main(arguments) == 0
    print(json.dumps(sorted(racing_variables(steps[0]))))
