"""The order in which a workflow runs and skips its stages."""

import pytest

from fedrad_server.workflows.workflow import Stage, StopWorkflow, Workflow


def create_stage(name):
    """Create a stage that appends `name` to the state, unless it is already there."""
    return Stage(
        name, lambda results: results.append(name), skip_if=lambda results: name in results
    )


def test_a_failed_workflow_resumes_without_repeating_completed_stages():
    errors = [OSError()]

    def fail_once(results):
        if errors:
            raise errors.pop()

    workflow = Workflow([create_stage("plan"), Stage("train", fail_once), create_stage("test")])
    results = []
    with pytest.raises(OSError):
        workflow.run_stages(results)
    assert results == ["plan"]
    workflow.run_stages(results)
    assert results == ["plan", "test"]


def test_a_stage_can_stop_the_workflow_without_an_error():
    def stop_workflow(results):
        raise StopWorkflow

    results = []
    Workflow([Stage("join", stop_workflow), create_stage("test")]).run_stages(results)
    assert results == []
