"""Lets a target take a stage's outputs from another target that made them from the very same inputs.

DVC's own run cache cannot do this, since its keys hold the paths.
"""

from pipeline.console import log
from pipeline.experiments.lockfile import declared_targets, locked_hashes
from pipeline.experiments.outputs import differing
from pipeline.files import link_file, link_files, write_text
from pipeline.graph import Stage
from pipeline.workspace import OUTPUT_MEMO, SPECS, Workspace, output


def take_from_another_target(stage: Stage, workspace: Workspace) -> bool:
    """Returns whether there was one. The files are linked, so they take no more space."""
    others = (other for other in declared_targets() if other != workspace)
    maker = next((other for other in others if _made_the_same(stage, other, workspace)), None)
    if maker is None:
        return False
    log.info("The same as for the target %s", maker.name)
    for one in stage.outputs:
        theirs = maker.path(one.path)
        ours = workspace.path(one.path)
        if theirs.is_dir():
            with output(ours) as folder:
                link_files(theirs, folder)
        elif one.cached:
            ours.unlink(missing_ok=True)
            link_file(theirs, ours)
        else:
            write_text(ours, theirs.read_text("utf-8"))
    return True


def _made_the_same(stage: Stage, maker: Workspace, taker: Workspace) -> bool:
    """Whether the taker's inputs, and the maker's outputs, are as dvc.lock records the maker's run."""
    locked = locked_hashes(maker.stage(stage.name))
    inputs = (SPECS / f"{stage.name}.json", *stage.reads)
    present = {taker.path(path): locked.get(str(maker.path(path))) for path in inputs}
    present |= {maker.path(path): locked.get(str(maker.path(path))) for path in stage.writes}
    expected = {str(path): digest for path, digest in present.items() if digest and path.exists()}
    return len(expected) == len(present) and not differing(expected, OUTPUT_MEMO)
