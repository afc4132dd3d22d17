"""Advice is proved by following it: each job fails, applies its first remedy, and finishes."""

import functools

import pytest

from running import JOBS, MIB, own_line

pytestmark = [pytest.mark.standin, pytest.mark.xdist_group("remedies")]

PLAIN = {
    "a_variable_is_not_read_again": ("capacity", "release"),
    "a_variable_that_is_read_again_stays": ("capacity", "activations"),
    "the_last_result_overlaps_the_next": ("capacity", "release"),
    "a_retry_is_inside_the_handler": ("capacity", "release"),
    "an_exception_is_stored": ("capacity", "release"),
    "gradients_are_spent": ("capacity", "release"),
    "a_checkpoint_is_read_onto_the_card": ("capacity", "release"),
    "each_round_keeps_its_model": ("capacity", "release"),
    "layers_keep_their_maps": ("capacity", "release"),
    "all_the_data_is_on_the_card": ("capacity", "release"),
    "weights_are_widened_for_saving": ("capacity", "release"),
    "an_average_waits_beside_the_update": ("capacity", "weights"),
    "validation_records_a_graph": ("capacity", "no_grad"),
    "a_teacher_is_not_frozen": ("capacity", "no_grad"),
    "a_cycle_waits_for_the_collector": ("garbage", "collect"),
    "the_update_has_temporaries": ("capacity", "optimizer"),
    "the_state_does_not_fit": ("capacity", "optimizer"),
    "the_weights_do_not_fit": ("capacity", "weights"),
    "the_state_leaves_the_batch_no_room": ("capacity", "activations"),
    "one_backward_pass_follows_many_batches": ("capacity", "activations"),
    "attention_stores_its_scores": ("capacity", "chunk"),
    "one_line_compares_all_pairs": ("capacity", "chunk"),
    "one_sample_is_long_in_the_job": ("spike", "input"),
    "one_sample_is_long_in_a_worker": ("spike", "input"),
    "a_column_meets_a_row": ("capacity", "input"),
    "small_blocks_pin_large_segments": ("fragmentation", "setting"),
    "each_graph_has_a_pool": ("fragmentation", "release"),
    "each_stream_strands_its_cache": ("stream_cache", "streams"),
    "another_process_has_the_card": ("outside", "outside"),
}
ON_LIBRARIES = {
    "trainer_gathers_logits": ("leak", "release"),
    "a_metric_is_never_reset": ("leak", "release"),
    "attention_is_eager": ("capacity", "chunk"),
    "checkpointing_is_idle": ("capacity", "activations"),
    "logits_are_cast_whole": ("capacity", "chunk"),
    "a_prompt_gets_all_its_logits": ("capacity", "chunk"),
    "the_cache_outgrows_the_card": ("leak", "release"),
}


@pytest.fixture(scope="module")
def outcome(run):
    """A job's error, its report, and its error after the edit."""

    @functools.cache
    def of_all(group):
        card, env = {"gpu_mb": 512}, {"HF_HUB_OFFLINE": "1"}
        return run(JOBS / "remedies.py", group, on="gpu", card=card, env=env).printed

    return lambda name: of_all("plain" if name in PLAIN else "libraries")[name]


@pytest.mark.parametrize(("name", "expected"), (PLAIN | ON_LIBRARIES).items())
def test_the_first_remedy_cures_the_job(outcome, name, expected):
    error, report, second_error = outcome(name)
    assert error, "the job fitted as it was"
    top, [device] = report["findings"][0], report["devices"]
    first = top["remedies"][0]
    assert (report["verdict"], first["kind"]) == expected, first["text"]
    assert second_error is None, first["text"]
    assert first["enough"] is not False
    assert top["advice"] == first["text"]
    assert error.startswith("CUDA out of memory. Tried to allocate")
    # A search of a library's variables may answer after the error, and then corrects the figures.
    assert f" Fix: {first['text'].partition(' That frees ')[0]}" in error
    assert name in ON_LIBRARIES or error.endswith(first["text"])
    assert sum(device["census"]["roles"].values()) == device["errors"][-1]["card"]["live"]


def test_the_finding_is_about_the_bytes_that_the_remedy_frees(outcome):
    top = outcome("a_variable_is_not_read_again")[1]["findings"][0]
    assert top["bytes"] == top["remedies"][0]["bytes"] == 300 * MIB
    assert top["holder"]["path"].startswith("statistics, local to a_variable_is_not_read_again")
    assert "statistics = mebibytes(300)" in map(own_line, [{"stack": top["stack"][2:]}])


def test_only_a_step_that_has_finished_shows_that_a_remedy_is_enough(outcome):
    def enough(name):
        return outcome(name)[1]["findings"][0]["remedies"][0]["enough"]

    assert enough("the_state_leaves_the_batch_no_room") is True
    assert enough("a_variable_that_is_read_again_stays") is None
    assert enough("small_blocks_pin_large_segments") is None


def test_an_error_between_passes_says_nothing_of_their_batch(outcome):
    report = outcome("weights_are_widened_for_saving")[1]
    assert report["devices"][0]["fit"] is None
    assert not any("batch size" in it["text"] for it in report["findings"][0]["remedies"])


@pytest.mark.parametrize("where", ["the_job", "a_worker"])
def test_a_spike_names_its_shape_and_its_samples(outcome, where):
    advice = outcome(f"one_sample_is_long_in_{where}")[1]["findings"][0]["advice"]
    assert "(samples 36, 43, 50, 57)" in advice
    assert "shape (4, 20000, 256)" in advice
