import json
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from streammix import Loader, Mix, Shards
from streammix.catalog import lengths
from tests.support.pictures import picture
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import tar_bytes, write_source

MIX = Path(__file__).parents[2] / "shards/mix.toml"


def colours(path):
    with Image.open(path) as sheet:
        return Counter({colour: count for count, colour in sheet.getcolors(sheet.width * sheet.height)})


def test_it_shows_the_batches_that_training_gets(run, report):
    shown = report("peek", MIX, "--batches", 2, "--step", 9)
    served = take(Loader(Mix.from_file(MIX, collate_fn=list)), 11)[9:]
    for name in ("handwritten", "printed"):
        assert [key for batch in shown["batches"] for key in batch["sources"][name]["keys"]] == keys_of(served, name)
    assert shown["fields"]["printed"]["png"]["example"] == "PNG 8 x 8 L"
    assert "84 from 4 shards" in run("peek", MIX).out


def test_it_names_every_document_of_each_row(run, report):
    Path("a.jsonl").write_text('{"ids": [1, 2, 3]}\n' * 4)
    Path("m.toml").write_text(
        'steps_per_epoch=9\n[sources.a]\nurls="a.jsonl"\ncount=2\nshuffle=false\npack_tokens={length=4, field="ids"}'
    )
    [batch] = report("peek", "m.toml", "--batches", 1, "--documents")["batches"]
    first, second = ([document["key"] for document in row] for row in batch["documents"])
    assert (len({*first, *second}), first[1]) == (3, second[0])
    assert second[1] in run("peek", "m.toml", "--batches", 1, "--documents").out
    assert second[1] not in run("peek", "m.toml", "--batches", 1).out


def test_it_shows_a_later_part_of_a_schedule(report):
    write_source("a", [9])
    Path("m.toml").write_text('[sources.a]\nurls="a"\ncount=2\nindex=false\n[[schedule]]\nstep=500\ncounts={a=5}')
    batches = report("peek", "m.toml", "--step", 499)["batches"]
    assert [batch["sources"]["a"]["count"] for batch in batches] == [2, 5, 5]


def test_the_contact_sheet_has_each_sample_in_its_sources_frame(run):
    Path("red.tar").write_bytes(tar_bytes([(f"{n}.png", picture("red", (200, 200))) for n in range(9)]))
    Path("lime.tar").write_bytes(tar_bytes([(f"{n}.png", picture("lime", (8, 8))) for n in range(9)]))
    assert run("peek", "red.tar:6", "lime.tar:3", "--image", "sheet.png").status == 0
    seen = colours("sheet.png")
    assert (seen[255, 0, 0], seen[0, 255, 0]) == (6 * 96 * 96, 3 * 96 * 96)
    assert seen[0x00, 0x72, 0xB2] > seen[0xD5, 0x5E, 0x00] > 3 * 4 * 96


def test_a_packed_row_s_images_are_described_and_drawn(run):
    members = [(f"{colour}.json", b"[1]") for colour in ("red", "lime")]
    members += [(f"{colour}.png", picture(colour)) for colour in ("red", "lime")]
    Path("a.tar").write_bytes(tar_bytes(sorted(members)))
    Path("m.toml").write_text(
        'steps_per_epoch=1\n[sources.a]\nurls="a.tar"\ncount=1\ndecode=true\ndecode_image={field="png"}\n'
        'pack_tokens={length=2, field="json", whole=true, keep="png"}'
    )
    assert "a list of 2, the first torch.uint8 [3, 12, 20]" in run("peek", "m.toml", "--image", "sheet.png").out
    seen = colours("sheet.png")
    assert min(seen[255, 0, 0], seen[0, 255, 0]) > 1000


def test_odd_samples_are_drawn_too(run):
    odd = [("text.txt", "größer\n".encode()), ("cut.jpg", picture(format="JPEG")[:200]), ("a.npy", b"")]
    odd += [("deep.png", picture(900, mode="I;16")), ("thin.png", picture("lime", (900, 1))), ("e.png", b"%!PS")]
    Path("odd.tar").write_bytes(tar_bytes(odd))
    assert "undecodable: " in run("peek", "odd.tar:6", "--image", "sheet.png").out
    assert colours("sheet.png")[0, 255, 0] == 96


def test_a_wrong_picture_name_is_refused(refusal):
    assert "ends in .png" in refusal("peek", MIX, "--image", "mix.toml")
    assert "does not exist" in refusal("peek", MIX, "--image", "gone/sheet.png")


def shown_keys(shown):
    return [[key for source in batch["sources"].values() for key in source["keys"]] for batch in shown["batches"]]


def write_mix(top="steps_per_epoch = 3", index="false"):
    write_source("a", [20, 9])
    write_source("b", [7])
    Path("m.toml").write_text(f'{top}\n[sources.a]\nurls="a"\ncount=4\nindex={index}\n[sources.b]\nurls="b"\ncount=1')
    return partial(Mix.from_file, "m.toml", collate_fn=list)


@pytest.mark.parametrize(
    ("top", "index", "workers"),
    [("steps_per_epoch=3", "false", 2), ("lanes=4", "true", 0), ('until="once"', "true", 0), ("seed=3", "true", 0)],
)
def test_any_step_of_any_rank_is_the_runs_own(report, top, index, workers):
    with Loader(write_mix(top, index)(rank=1, world_size=2), num_workers=workers) as loader:
        served = take(loader, 13)[11:]
    shown = report("peek", "m.toml", "--ranks", 2, "--rank", 1, "--workers", workers, "--step", 11, "--batches", 2)
    assert shown_keys(shown) == [keys_of([batch]) for batch in served]
    assert [batch["step"] for batch in shown["batches"]] == [11, 12]


def test_it_counts_a_large_source_as_the_run_would(report, monkeypatch):
    monkeypatch.setattr(lengths, "COUNTED_FREELY", 0)
    write_source("a", [30])
    served = take(Loader(Mix({"a": Shards("a")}, [4], collate_fn=list)), 1)
    assert shown_keys(report("peek", "a:4", "--batches", 1)) == [keys_of(served)]


def test_a_far_step_of_counted_sources_is_reached_at_once(report):
    loader = Loader(write_mix(index="true")())
    loader.seek(10**9)
    assert shown_keys(report("peek", "m.toml", "--step", 10**9, "--batches", 1)) == [keys_of(take(loader, 1))]


def test_it_goes_on_from_states_on_their_ranks_or_on_others(report, refusal):
    make = write_mix()
    _, states = run_ranks(make, 2, 5)
    for rank, state in enumerate(states):
        Path(f"{rank}.json").write_text(json.dumps(state), encoding="utf-8-sig")
    Path("all.json").write_text(json.dumps(states))
    same, _ = run_ranks(make, 2, 3, state=states)
    assert shown_keys(report("peek", "m.toml", "--state", "1.json", "--rank", 1)) == [keys_of([b]) for b in same[1::2]]
    alone, _ = run_ranks(make, 1, 3, state=states)
    for given in (["--state", "all.json"], ["--state", "0.json", "--state", "1.json"]):
        shown = report("peek", "m.toml", *given, "--ranks", 1, "--step", 7, "--batches", 1)
        assert shown_keys(shown) == [keys_of(alone[2:])]
    assert "at step 5, past --step 2" in refusal("peek", "m.toml", "--state", "all.json", "--step", 2)
    assert "is not JSON" in refusal("peek", "m.toml", "--state", "a/000.tar")
    assert "needs --ranks above it" in refusal("peek", "m.toml", "--rank", 1)


def test_a_pass_without_padding_is_shown_to_its_end(report, refusal):
    served = list(Loader(write_mix('until="once"\npad=false')()))
    assert shown_keys(report("peek", "m.toml", "--batches", 99)) == [keys_of([batch]) for batch in served]
    assert "has ended by step 8" in refusal("peek", "m.toml", "--step", 8)


def test_a_python_mix_is_shown_after_its_stages(run, report, refusal, python_mix):
    Path("red.tar").write_bytes(tar_bytes([(f"{n}.png", picture("red", (200, 200))) for n in range(9)]))
    red = 'Shards("red.tar").select(lambda s: s["__key__"] != "3").decode("torchrgb").to_tuple("png", "__key__")'
    words = 'Stream(["a b", "c"], split=True).flat_map(str.split)'
    name, mix = python_mix(f'Mix({{"red": {red}, "words": {words}}}, [5, 2], steps_per_epoch=9, by_source=True)')
    shown = report("peek", name, "--step", 2, "--image", "sheet.png")
    assert shown["batches"][0]["sources"]["red"]["keys"] == list(take(Loader(mix), 3)[2]["red"][1])
    assert shown["fields"]["red"]["[0]"]["example"] == "torch.float32 [3, 200, 200]"
    assert shown["fields"]["words"]["itself"]["example"] == "b"
    assert colours("sheet.png")[255, 0, 0] == 5 * 96 * 96
    assert "5 from 1 shard" in run("peek", name).out
    name, _ = python_mix("Mix([Stream(range(9), split=False)], [2], steps_per_epoch=9)")
    assert "splits itself" in refusal("peek", name, "--ranks", 2)


@pytest.mark.parametrize("index", ["true", "false"])
def test_under_global_batch_size_it_counts_optimizer_steps(report, index):
    write_source("a", [30, 18])
    Path("m.toml").write_text(f'global_batch_size=8\nsteps_per_epoch=9\n[sources.a]\nurls="a"\ncount=2\nindex={index}')
    loader = Loader(Mix.from_file("m.toml", rank=1, world_size=2, collate_fn=list))
    take(loader, 2)
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    served = take(loader, 7)[4:]
    for start in ("--ranks", 2), ("--state", "state.json"):
        shown = report("peek", "m.toml", *start, "--rank", 1, "--step", 3)["batches"]
        assert [batch["step"] for batch in shown] == [3, 3, 4]
        assert [key for batch in shown for key in batch["sources"]["a"]["keys"]] == keys_of(served)
