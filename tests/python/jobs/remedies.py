"""Jobs that do not fit a card of 512 MiB. Each runs twice: as it is, and then with the text of its
first remedy, of which it applies whatever it finds."""

import gc
import io
import json
import re
import sys

import torch
import torch._dynamo
import torch.nn.functional as F
from forking import MIB, Scenarios
from sized import attempt, generate, language_model, network, rand, tokens, update
from torch import nn
from torch.utils.data import DataLoader

from standin import control

plain, on_libraries = Scenarios(), Scenarios()


def says(advice, pattern):
    """The pattern's first group or whole match in the advice, or None."""
    found = re.search(pattern, advice)
    return found and found[found.lastindex or 0]


def mebibytes(count):
    return rand(count * MIB, dtype=torch.uint8)


@plain
def a_variable_is_not_read_again(advice):
    model = network(512, 4)
    statistics = mebibytes(300)
    statistics.zero_()
    if says(advice, "del statistics once"):
        del statistics
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        update(optimizer, model(rand(12_000, 512)).sum())


@plain
def a_variable_that_is_read_again_stays(advice):
    model, table = network(512, 4), mebibytes(300)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        rows = int(says(advice, r"run a few steps at (\d+)") or 12_000)
        update(optimizer, model(rand(rows, 512)).sum() + table[0])


@plain
def the_last_result_overlaps_the_next(advice):
    for _ in range(3):
        image = mebibytes(300)
        image.zero_()
        if says(advice, "del image once"):
            del image


@plain
def a_retry_is_inside_the_handler(advice):
    def render(size):
        canvas = mebibytes(size)
        return canvas + canvas

    try:
        return render(400).numel()
    except torch.OutOfMemoryError:
        if not says(advice, "after the except block"):
            return render(200).numel()
    return render(200).numel()


@plain
def an_exception_is_stored(advice):
    def trial():
        scratch = mebibytes(300)
        raise ValueError(scratch.numel())

    problems = []
    for _ in range(2):
        try:
            trial()
        except ValueError as error:
            problems.append(str(error) if says(advice, r"str\(error\) in problems") else error)
    return len(problems)


@plain
def gradients_are_spent(advice):
    model = network(2048, 10)
    solver = torch.optim.SGD(model.parameters(), foreach=False)
    # A workspace that cuBLAS took later would pin the segment of the large block.
    update(solver, model(rand(8, 2048)).sum())
    for _ in range(3):
        mebibytes(260)
        solver.zero_grad()
        model(rand(8, 2048)).sum().backward()
        solver.step()
        if says(advice, r"solver.zero_grad\(\) right after solver.step\(\)"):
            solver.zero_grad()


@plain
def a_checkpoint_is_read_onto_the_card(advice):
    model, file = network(2048, 18), io.BytesIO()
    torch.save([torch.empty(2048, 2048) for _ in range(18)], file)
    file.seek(0)
    saved = torch.load(file, map_location=says(advice, r'map_location="(\w+)"') or "cuda")
    return len(model) + len(saved)


@plain
def each_round_keeps_its_model(advice):
    finished = []
    for _ in range(2):
        model = network(2048, 18)
        with torch.no_grad():
            for _ in range(3):
                model(rand(8, 2048))
        finished.append(model.to("meta") if says(advice, "the one in .* to the CPU") else model)
    return len(finished)


@plain
def layers_keep_their_maps(advice):
    class Layer(nn.Module):
        def forward(self, x):
            wide = x.repeat(1, 8)
            if not says(advice, r"model\[\*\]\.saliency"):
                self.saliency = wide
            return x + wide[:, :256]

    model = nn.Sequential(*(Layer() for _ in range(12)))
    model(rand(8000, 256))


@plain
def all_the_data_is_on_the_card(advice):
    data = torch.empty(
        220_000, 512, device="cpu" if says(advice, "data .* host memory") else "cuda"
    )
    model = network(512, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for rows in data.split(4000)[:3]:
        update(optimizer, model(rows.cuda()).sum())


@plain
def weights_are_widened_for_saving(advice):
    model = network(2048, 24).bfloat16()
    with torch.no_grad():
        for _ in range(4):
            model(rand(8, 2048, dtype=torch.bfloat16))
    place = "cpu" if says(advice, "move it to host memory") else "cuda"
    return len([it.detach().double().to(place) for it in model.parameters()])


@plain
def an_average_waits_beside_the_update(advice):
    model = network(2048, 6)
    average = network(2048, 10, "cpu" if says(advice, "Move average to the CPU") else "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        update(optimizer, model(rand(8, 2048)).sum())
    return len(average)


@plain
def validation_records_a_graph(advice):
    model = network(512, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        update(optimizer, model(rand(64, 512)).sum())
    model.eval()
    line = sys._getframe().f_lineno + 2
    with torch.set_grad_enabled(not says(advice, rf"remedies.py:{line} under torch.no_grad")):
        model(rand(20_000, 512))


@plain
def a_teacher_is_not_frozen(advice):
    teacher, student = network(512, 16), network(512, 2)
    if says(advice, r"teacher.requires_grad_\(False\)"):
        teacher.requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters())
    for _ in range(3):
        x = rand(10_000, 512)
        update(optimizer, F.mse_loss(student(x), teacher(x)))


@plain
def a_cycle_waits_for_the_collector(advice):
    gc.disable()
    node = {"buffer": mebibytes(300)}
    node["self"] = node
    del node
    if says(advice, r"gc.collect\(\)"):
        gc.collect()
    mebibytes(300)


@plain
def the_update_has_temporaries(advice):
    model = network(1024, 26)
    optimizer = torch.optim.Adam(model.parameters(), fused=bool(says(advice, "fused=True")) or None)
    for _ in range(3):
        update(optimizer, model(rand(8, 1024)).sum())


@plain
def the_state_does_not_fit(advice):
    model = network(1024, 36)
    name = says(advice, r"torch.optim.(\w+)")
    parameters = model.parameters()
    optimizer = getattr(torch.optim, name)(parameters) if name else torch.optim.Adam(parameters)
    for _ in range(2):
        update(optimizer, model(rand(8, 1024)).sum())


@plain
def the_weights_do_not_fit(advice):
    model = network(2048, 40, "meta")
    model.to(getattr(torch, says(advice, r"model.to\(torch.(\w+)\)") or "float32"))
    model.to_empty(device="cuda")


@plain
def the_state_leaves_the_batch_no_room(advice):
    model = network(1024, 16)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    rows = int(says(advice, r"from 2900 to (\d+)") or 2900)
    for _ in range(4):
        update(optimizer, model(rand(rows, 1024)).sum())


@plain
def one_backward_pass_follows_many_batches(advice):
    model, total = network(512, 4), 0
    for _ in range(40):
        total = total + model(rand(2000, 512)).sum()
        if says(advice, r"backward\(\) in each turn"):
            total.backward()
            total = rand(1, requires_grad=True)
    total.backward()


@plain
def attention_stores_its_scores(advice):
    class Attention(nn.Module):
        def forward(self, x):
            if says(advice, "F.scaled_dot_product_attention"):
                return F.scaled_dot_product_attention(x, x, x)
            return (x @ x.mT).softmax(-1) @ x

    model = nn.Sequential(*(Attention() for _ in range(6)))
    model(rand(1, 8, 2048, 64, requires_grad=True)).sum().backward()


@plain
def one_line_compares_all_pairs(advice):
    points = rand(9000, 64)
    for part in points.split(500 if says(advice, "in pieces") else len(points)):
        (part @ points.T * 2).argmax(1)


def one_sample_is_long(advice, workers):
    longest = int(says(advice, r"has fitted is \(4, (\d+),") or 20_000)
    lengths = [min(20_000 if index == 57 else 200 + index, longest) for index in range(80)]
    loader = DataLoader(
        lengths,
        batch_size=4,
        sampler=[index * 7 % 80 for index in range(80)],
        num_workers=workers,
        collate_fn=lambda each: (len(each), max(each), 256),
    )
    model = network(256, 4)
    for shape in loader:
        model(rand(*shape)).sum().backward()


@plain
def one_sample_is_long_in_the_job(advice):
    one_sample_is_long(advice, 0)


@plain
def one_sample_is_long_in_a_worker(advice):
    one_sample_is_long(advice, 1)


@plain
def a_column_meets_a_row(advice):
    guess, truth = rand(50_000, 1), rand(50_000)
    if says(advice, r"guess has shape \(50000, 1\) and truth \(50000,\)"):
        guess = guess.squeeze(1)
    (guess - truth).sum()


@plain
def small_blocks_pin_large_segments(advice):
    if setting := says(advice, r"Add (\S+) to PYTORCH_CUDA_ALLOC_CONF"):
        torch.cuda.memory._set_allocator_settings(setting)
    staged = [mebibytes(110) for _ in range(4)]
    del staged
    kept = [mebibytes(60) for _ in range(4)]
    return len([*kept, mebibytes(150)])


@plain
def each_graph_has_a_pool(advice):
    pool = torch.cuda.graph_pool_handle() if says(advice, "graph_pool_handle") else None
    graphs = [torch.cuda.CUDAGraph() for _ in range(6)]
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            mebibytes(120).zero_()


@plain
def each_stream_strands_its_cache(advice):
    streams = [torch.cuda.Stream() for _ in range(1 if says(advice, "streams once") else 6)]
    kept = []
    for turn in range(6):
        with torch.cuda.stream(streams[turn % len(streams)]):
            mebibytes(120)
            kept.append(mebibytes(2))


@plain
def another_process_has_the_card(advice):
    control.occupy(0 if says(advice, "Stop process 4000000") else 400 * MIB)
    mebibytes(200)


@on_libraries
def trainer_gathers_logits(advice):
    from transformers import Trainer, TrainingArguments

    steps = says(advice, r"eval_accumulation_steps=(\d+)")
    arguments = TrainingArguments(
        "trainer",
        per_device_eval_batch_size=2,
        eval_accumulation_steps=steps and int(steps),
        report_to="none",
        disable_tqdm=True,
    )
    rows = [dict.fromkeys(["input_ids", "labels"], torch.zeros(128, dtype=torch.long))] * 40
    model = language_model(1, vocabulary=16_000)
    Trainer(model, arguments, compute_metrics=lambda _: {}).evaluate(rows)


@on_libraries
def a_metric_is_never_reset(advice):
    import lightning
    import torchmetrics

    class Segmenter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.scores = network(64, 1, "cpu"), torchmetrics.CatMetric("disable")

        def training_step(self, x):
            y = self.net(x)
            self.scores.update(y.detach())
            return y.mean()

        def on_train_epoch_end(self):
            if says(advice, r"reset\(\) after each epoch"):
                self.scores.reset()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(max_epochs=8, devices=1, **dict.fromkeys(quiet, False))
    trainer.fit(Segmenter(), DataLoader([torch.empty(40_000, 64)] * 10, batch_size=None))


@on_libraries
def attention_is_eager(advice):
    model = language_model(4, attention=says(advice, r'attn_implementation="(\w+)"') or "eager")
    model(tokens(1, 3000), use_cache=False).logits.sum().backward()


@on_libraries
def checkpointing_is_idle(advice):
    model = language_model(12)
    model.gradient_checkpointing_enable()
    model.train(bool(says(advice, r"model.train\(\)")))
    model(tokens(32, 128), use_cache=False).logits.sum().backward()


@on_libraries
def logits_are_cast_whole(advice):
    model = language_model(1, 64, 50_000)
    with torch.no_grad():
        logits = model(tokens(1, 1000), use_cache=False).logits
        for part in logits.split(100 if says(advice, "slices of the tokens") else 1000, 1):
            F.log_softmax(part * 2, -1).sum()


@on_libraries
def a_prompt_gets_all_its_logits(advice):
    model, keep = language_model(1, 64, 50_000), int(says(advice, r"logits_to_keep=(\d)") or 0)
    with torch.no_grad():
        model(tokens(1, 2600), logits_to_keep=keep)


@on_libraries
def the_cache_outgrows_the_card(advice):
    prompts = tokens(400 if says(advice, "number of prompts") else 1600, 4)
    generate(language_model(4), prompts, 60)


if __name__ == "__main__":
    outcomes = {}
    if sys.argv[1] == "libraries":
        import lightning  # noqa: F401
        from transformers import LlamaForCausalLM, Trainer  # noqa: F401
    for job in on_libraries if sys.argv[1] == "libraries" else plain:
        if job.__name__ in sys.argv[2:] or not sys.argv[2:]:
            error, _, report = attempt(job, "")
            advice = report["findings"][0]["advice"] if error else ""
            outcomes[job.__name__] = [error, report, error and attempt(job, advice)[0]]
    print(json.dumps(outcomes))
