"""MixTrainer. tests/examples/trainers kills and resumes it on two ranks."""

import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from streammix import Collate, Loader, Mix, RemoteMix, Schedule, Shards, Stream, Tokens
from streammix.errors import ConfigError, SampleError, StateError
from tests.examples.trainers.launch import run, torchrun
from tests.service.serving import serving
from tests.support.pictures import picture
from tests.support.runs import take
from tests.support.shards import tar_bytes, write_source

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hf():
    """Imported late, since the quick suite goes without transformers."""
    from tests.integrations import models

    return models


@pytest.fixture
def mix(hf):
    def mix(**options):
        kept = Stream(hf.points(range(100, 130)), split=True).select(lambda one: one["x"] % 3)
        return Mix({"a": hf.points(range(30)), "b": kept}, [3, 2], **{"steps_per_epoch": 7} | options)

    return mix


def trained(hf, mix, folder, resume=None, **options):
    trainer = hf.MixTrainer(hf.Line(), hf.arguments(folder, **{"save_steps": 1} | options), train_dataset=mix)
    trainer.train(resume)
    return trainer


def test_streammix_does_not_import_transformers():
    code = "import sys; from streammix import *; import streammix.cli; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_with_accumulation_it_takes_each_batch_once_and_resumes_bit_for_bit_at_every_step(hf, mix, tmp_path):
    options = {"gradient_accumulation_steps": 3, "num_train_epochs": 2, "logging_steps": 1}
    unbroken = trained(hf, mix(), tmp_path, **options)
    batches = [batch["x"].int().tolist() for batch in take(Loader(mix()), 14)]
    assert unbroken.model.seen == batches
    assert unbroken.get_total_train_batch_size(unbroken.args) == 15
    assert unbroken.num_examples(unbroken.get_train_dataloader()) == 35
    logs = unbroken.state.log_history[:-1]
    assert [log["data/a/samples"] for log in logs] == [3 * done for done in (3, 6, 7, 10, 13, 14)]
    assert (logs[-1]["data/b/passes"], logs[-1]["data/b/rejected"], logs[-1]["data/b/skipped"]) == (2, 13, 0)
    for step, done in enumerate((3, 6, 7, 10, 13), 1):
        resumed = trained(hf, mix(), tmp_path / "again", str(tmp_path / f"checkpoint-{step}"), **options)
        assert resumed.model.seen == batches[done:]
        assert torch.equal(resumed.model.slope, unbroken.model.slope)
        assert resumed.state.epoch == 2


def test_a_checkpoint_without_a_state_is_refused_and_the_remedy_seeks(hf, tmp_path):
    mix, options = Mix([hf.points(range(30))], [4]), {"gradient_accumulation_steps": 2, "save_steps": 5}
    unbroken = trained(hf, mix, tmp_path, max_steps=7, **options).model.seen
    assert len(trained(hf, mix, tmp_path, True, max_steps=9, **options).model.seen) == 1 + 2
    (state := tmp_path / "checkpoint-5/loader.json").write_text("{")
    with pytest.raises(StateError, match="is damaged"):
        trained(hf, mix, tmp_path, state.parent, **options)
    state.unlink()
    with pytest.raises(StateError, match=r"has no loader\.json.* set ignore_data_skip=True"):
        trained(hf, mix, tmp_path, str(state.parent), **options)
    resumed = trained(hf, mix, tmp_path, str(state.parent), max_steps=7, ignore_data_skip=True, **options)
    assert resumed.model.seen == unbroken[9:]
    with pytest.raises(StateError, match="no whole checkpoint"):
        trained(hf, mix, tmp_path, str(tmp_path / "gone"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_device_train_batch_size": 32}, "is 32, but the mix's batches hold 5"),
        ({"per_device_eval_batch_size": 32}, "is 32, but the mix's batches hold 5"),
        ({"data_seed": 3}, "Pass it to the mix as seed="),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"dataloader_in_order": False}, "in_order"),
        ({"batch_eval_metrics": True}, "preprocess_logits_for_metrics"),
    ],
)
def test_arguments_that_contradict_the_mix_are_refused_at_once(hf, mix, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        hf.MixTrainer(hf.Line(), hf.arguments(tmp_path, **options), train_dataset=mix(), eval_dataset={"e": mix()})


def test_mixes_that_do_not_fit_their_use_are_refused(hf, mix, tmp_path):
    def trainer(**options):
        return hf.MixTrainer(hf.Line(), hf.arguments(tmp_path, per_device_train_batch_size=5), **options)

    few = hf.points(range(9))
    for options, message in [
        ({"train_dataset": Mix([few], [5], until="once")}, "is for evaluation"),
        ({"eval_dataset": Mix([few], [5])}, 'give it until="once"'),
        ({"train_dataset": mix(rank=0, world_size=2)}, "split among 2 rank"),
        ({"train_dataset": mix(collate_fn=Collate()), "data_collator": list}, "Leave one of them out"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trainer(**options)
    with pytest.raises(ConfigError, match=r"none of the fields \['png'\]"):
        trainer(train_dataset=Mix([[{"png": 1}]], [5])).train()
    with pytest.raises(SampleError, match="no sample to evaluate"):
        trainer().evaluate(Mix([Stream(few, split=True).select(lambda _: False)], [2], until="once", pad=False))


def assert_as_a_plain_loop(hf, metrics):
    for name, (_, numbers) in hf.uneven_mixes().items():
        assert metrics[f"eval_{name}_seen"] == [2 * n for n in numbers]
        assert metrics[f"eval_{name}_loss"] == pytest.approx(1.5 * sum(numbers) / len(numbers))


def test_evaluation_counts_each_sample_once_every_time(hf, tmp_path):
    mixes = {name: mix for name, (mix, _) in hf.uneven_mixes().items()}
    args = hf.arguments(tmp_path, dataloader_num_workers=2)
    trainer = hf.MixTrainer(hf.Line(), args, eval_dataset=mixes, compute_metrics=hf.labels_seen)
    for _ in range(2):
        assert_as_a_plain_loop(hf, trainer.evaluate())
    assert sorted(trainer.predict(mixes["padded"]).predictions * 2) == hf.uneven_mixes()["padded"][1]
    plain = trainer.evaluate(hf.points(range(11)))
    assert plain["eval_seen"] == list(range(0, 22, 2))


def test_ranks_whose_data_ends_early_or_never_begins_stay_in_step(hf, tmp_path):
    run([*torchrun(2), "-m", "tests.integrations.models", tmp_path], tmp_path / "log.txt")
    for rank in range(2):
        assert_as_a_plain_loop(hf, json.loads((tmp_path / f"{rank}.json").read_text()))


def test_a_mixs_own_collate_fn_sees_our_fields_but_the_model_does_not(hf, mix, tmp_path):
    def collate(samples):
        batch = Collate()(samples)
        return {"x": batch["x"].float(), "labels": batch["labels"], "__source__": batch["__source__"]}

    assert [len(batch) for batch in trained(hf, mix(collate_fn=collate), tmp_path, max_steps=2).model.seen] == [5, 5]


@pytest.mark.parametrize("collate_fn", [None, Collate()])
def test_images_that_are_decoded_into_their_batch_lose_their_padding_too(hf, tmp_path, collate_fn):
    class Redness(torch.nn.Linear):
        def forward(self, image, labels):
            return {"loss": (image[:, 0].float().mean((1, 2)) - labels).abs().mean(), "logits": labels}

    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{red}.png", picture((red, 0, 0))) for red in range(0, 70, 10)]))
    source = Shards(tmp_path / "a.tar").decode_image("png", 8).map(lambda one: one | {"labels": int(one["__key__"])})
    trainer = hf.MixTrainer(Redness(1, 1), hf.arguments(tmp_path, dataloader_num_workers=1, label_names=["labels"]))
    output = trainer.predict(Mix([source], [3], until="once", collate_fn=collate_fn))
    assert (sorted(output.predictions), output.metrics["test_loss"]) == (list(range(0, 70, 10)), 0)


def test_a_remote_mix_trains_and_evaluates_as_the_local_one(hf, tmp_path):
    write_source(tmp_path / "a", [11])
    source = Shards(tmp_path / "a").map(lambda one: {"x": (n := float(one["__key__"][-2:])), "labels": 2 * n})
    train, held_out = Mix([source], [4]), Mix([source], [4], until="once")
    with serving(train) as first, serving(held_out) as second:
        trainer = trained(hf, RemoteMix(first), tmp_path, max_steps=3)
        assert trainer.model.seen == trained(hf, train, tmp_path / "local", max_steps=3).model.seen
        assert trainer.evaluate(RemoteMix(second))["eval_loss"] == pytest.approx(5 * (2 - trainer.model.slope.item()))


def test_a_language_model_takes_packed_rows_through_the_trainers_collator(hf, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    from streammix.internals.trainers import model_inputs

    documents = Stream([{"ids": [1 + n % 5] * n} for n in range(1, 30)], split=True).rename(input_ids="ids")
    rows = documents.pack_tokens(16, field="input_ids").map(lambda row: row | {"labels": row["input_ids"]})
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=16, n_embd=16, n_layer=1, n_head=1))
    mixes = {
        "train_dataset": Mix([rows], [4], steps_per_epoch=20),
        "eval_dataset": Mix([rows], [4], until="once", pad=False),
    }
    trainer = hf.MixTrainer(model, hf.arguments(tmp_path, num_train_epochs=1, save_strategy="no"), **mixes)
    assert {"input_ids", "labels", "document_ids"} & model_inputs(trainer) == {"input_ids", "labels"}
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2


def packed_chats(**also):
    """Each row has two chats of 6 tokens, and 4 of padding."""
    chats = [
        {"input_ids": (ids := list(range(2 + n, 8 + n))), "labels": ids, "attention_mask": [1] * 6} for n in range(8)
    ]
    return Stream(chats, split=True).pack_tokens(16, field="input_ids", also={"labels": -100, **also}, whole=True)


def without(*fields):
    return lambda row: {name: value for name, value in row.items() if name not in fields}


@pytest.mark.parametrize(
    "case", ["tokenizer", "collator", "cache", "own mask", "own collate_fn", "no document_ids", "cu_seqlens"]
)
def test_packed_chats_do_not_attend_to_each_other(hf, tmp_path, case):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(32)}, unk_token="w1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    rows = packed_chats(attention_mask=0) if case.startswith("own") else packed_chats()
    if case == "no document_ids":
        rows = rows.map(without("document_ids"))
    collate_fns = {"own collate_fn": Collate(), "cu_seqlens": Collate(cu_seqlens=True)}
    mix = Mix([rows], [2], steps_per_epoch=2, collate_fn=collate_fns.get(case))
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False) if case == "collator" else None
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, seen = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(dict(inputs)), with_kwargs=True)
    arguments = hf.arguments(tmp_path, max_steps=1, save_strategy="no", use_cache=case == "cache")
    trainer = hf.MixTrainer(model, arguments, collator, train_dataset=mix, processing_class=tokenizer)
    trainer.train()
    trainer.evaluate(mix)

    for inputs in seen[:2]:  # of training and of evaluation
        if case == "cu_seqlens":
            assert (inputs["cu_seq_lens_q"].tolist(), inputs["max_length_k"]) == ([0, 6, 12, 16, 22, 28, 32], 6)
        with torch.no_grad():
            second_chat = model(**inputs).logits[:, 6:12]
            torch.testing.assert_close(second_chat, model(inputs["input_ids"][:, 6:12]).logits)


def test_a_model_that_cannot_keep_packed_chats_apart_is_refused_and_the_remedy_trains(hf, tmp_path):
    from transformers import BertConfig, BertForMaskedLM, BloomConfig, BloomForCausalLM, GPT2Config, GPT2LMHeadModel

    def train(model, rows, **options):
        arguments = hf.arguments(tmp_path, max_steps=1, save_strategy="no")
        return hf.MixTrainer(model, arguments, train_dataset=Mix([rows], [2], steps_per_epoch=2, **options)).train()

    def tokens_alone(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels")}

    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for model, options, why in [
        (BloomForCausalLM(BloomConfig(**sizes)), {}, "BloomForCausalLM takes no position_ids"),
        (BertForMaskedLM(BertConfig(**sizes)), {}, "BertForMaskedLM is not a causal model"),
        (GPT2LMHeadModel(GPT2Config(**sizes)), {"collate_fn": tokens_alone}, "batch has no position_ids"),
    ]:
        with pytest.raises(ConfigError, match=why):
            train(model, packed_chats(), **options)
        assert train(model, packed_chats().map(without("position_ids", "document_ids")), **options).global_step == 1


def test_global_batch_size_sets_the_accumulation_and_schedules_follow_the_trainers_steps(hf, tmp_path):
    sources = [hf.points(range(30)), hf.points(range(100, 130))]
    mix = Mix(sources, Schedule({0: [2, 0], 2: [0, 2]}), global_batch_size=6, steps_per_epoch=2)
    unbroken = trained(hf, mix, tmp_path, num_train_epochs=2)
    assert (unbroken.state.global_step, unbroken.get_total_train_batch_size(unbroken.args)) == (4, 6)
    assert [min(batch) >= 100 for batch in unbroken.model.seen] == [False] * 6 + [True] * 6
    resume = partial(trained, hf, mix, tmp_path / "again", str(tmp_path / "checkpoint-3"), num_train_epochs=2)
    assert resume().model.seen == unbroken.model.seen[9:]
    (tmp_path / "checkpoint-3/loader.json").unlink()
    assert resume(ignore_data_skip=True).model.seen[:3] == unbroken.model.seen[9:]
    with pytest.raises(ConfigError, match="is 2, but the mix's global_batch_size takes 3"):
        resume(gradient_accumulation_steps=2)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=1))


@pytest.mark.parametrize("case", ["Tokens", "named labels", "packed labels", "own collate_fn", "served"])
def test_targets_reach_the_loss_shifted_only_once(hf, tmp_path, case):
    (np.arange(160) % 23).astype("uint16").tofile(tmp_path / "web.bin")
    field = "labels" if case.endswith("labels") else "targets"
    rows = Tokens(tmp_path / "web.bin", 16, dtype="uint16", separator=0, targets=field)
    if case == "packed labels":
        chats = [{"input_ids": [n, 2, 3, 4, 5], "labels": [-100, -100, 3, 4, 5]} for n in range(9)]
        rows = Stream(chats, split=True).pack_tokens(16, field="input_ids", also={"labels": -100}, targets="labels")
    mix = Mix([rows], [2], steps_per_epoch=1, collate_fn=Collate() if case == "own collate_fn" else None)
    model = tiny_gpt2().eval()
    [batch] = Loader(mix)
    logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[field].flatten())

    with serving(mix) if case == "served" else nullcontext() as url:
        dataset = RemoteMix(url) if url else mix
        trainer = hf.MixTrainer(model, hf.arguments(tmp_path, max_steps=1, save_strategy="no"), train_dataset=dataset)
        assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
        with trainer.get_train_dataloader() as loader:
            [inputs] = loader
    assert torch.equal(inputs["shift_labels"], batch[field])
    assert torch.equal(inputs["labels"][:, 1:], batch[field][:, :-1])


def test_targets_that_the_loss_would_miss_or_shift_again_are_refused(hf, tmp_path):
    np.arange(160, dtype="uint16").tofile(tmp_path / "web.bin")
    rows = Tokens(tmp_path / "web.bin", 16, dtype="uint16", targets="targets")
    for source, message in (
        (rows.map(lambda row: row | {"labels": row["input_ids"]}), "both labels and the targets"),
        (rows.rename(labels="targets"), "finds no field 'targets'"),
    ):
        trainer = hf.MixTrainer(tiny_gpt2(), hf.arguments(tmp_path), train_dataset=Mix([source], [2]))
        with pytest.raises(ConfigError, match=message):
            next(iter(trainer.get_train_dataloader()))
