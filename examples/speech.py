"""Learn spoken digits in English and German, from batches that are measured in seconds.

    pip install ".[audio]"    # and espeak-ng, which speaks the data: apt-get install espeak-ng
    python examples/speech.py build/speech

A stored sample is a long recording with the times of its utterances. It is cut into these as it is read, and a batch
holds as many utterances of like length as fit in 30 seconds. English gets two thirds of the seconds.
"""

import argparse
import io
import random
import subprocess
import wave
from pathlib import Path

import numpy as np
import torch
import webdataset
from torch import nn

from streammix import Collate, Loader, Mix, Shards

WEIGHTS = {"en": 2, "de": 1}
RATE, FRAME = 22_050, 441  # espeak-ng's samples a second; those of 20 ms
STRIDE, BLANK = 5, 10  # the model names a digit, or a blank, for every five frames


def speak(digits: list[int], language: str, speed: int) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", language, "-s", str(speed), " ".join(map(str, digits))]
    with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as spoken:
        return np.frombuffer(spoken.readframes(spoken.getnframes()), np.int16)


def as_wav(sound: np.ndarray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(RATE)
        wav.writeframes(sound.tobytes())
    return file.getvalue()


def write_recordings(path: Path, language: str) -> None:
    draw = random.Random(language)
    with webdataset.TarWriter(str(path)) as shard:
        for number in range(20):
            said = [draw.choices(range(10), k=draw.randint(1, 8)) for _ in range(10)]
            sounds = [speak(digits, language, draw.randint(160, 220)) for digits in said]
            times = np.cumsum([0, *map(len, sounds)]) / RATE
            cuts = [{"start": times[n], "end": times[n + 1], "digits": digits} for n, digits in enumerate(said)]
            shard.write({"__key__": f"{number:04d}", "wav": as_wav(np.concatenate(sounds)), "json": cuts})


def utterances(recording: dict):
    sound, rate = recording["wav"]
    for cut in recording["json"]:
        # A copy, so that an utterance that waits for its batch does not keep the whole recording in memory.
        yield {"audio": sound[0, round(cut["start"] * rate) : round(cut["end"] * rate)].clone(), "text": cut["digits"]}


def seconds(utterance: dict) -> float:
    return len(utterance["audio"]) / RATE


def spectrogram(audio: torch.Tensor) -> torch.Tensor:
    spectrum = torch.stft(audio, 256, FRAME, window=torch.hann_window(256), return_complex=True)
    return (spectrum[:, :64].abs() + 0.1).log()


def main(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    for language in WEIGHTS:
        write_recordings(args.folder / f"{language}.tar", language)
    sources = {
        language: Shards(args.folder / f"{language}.tar").decode("audio").flat_map(utterances).sort_by(seconds)
        for language in WEIGHTS
    }
    collate = Collate(pad={"audio": 0, "text": BLANK})
    mix = Mix(sources, weights=WEIGHTS, batch_length=30, steps_per_epoch=args.steps, collate_fn=collate)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is tiny, so leave the cores to the workers
    model = nn.Sequential(
        *(nn.BatchNorm1d(64), nn.Conv1d(64, 64, 9, STRIDE, padding=4), nn.ReLU()),
        *(nn.BatchNorm1d(64), nn.Conv1d(64, 64, 3, padding=1), nn.ReLU()),
        *(nn.BatchNorm1d(64), nn.Conv1d(64, BLANK + 1, 1), nn.LogSoftmax(1)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    padded = 0
    with Loader(mix, num_workers=args.workers) as loader:
        for step, batch in enumerate(loader, 1):
            scores = model(spectrogram(batch["audio"])).permute(2, 0, 1)
            frames = batch["audio_length"] // (FRAME * STRIDE)
            loss = nn.functional.ctc_loss(scores, batch["text"], frames, batch["text_length"], blank=BLANK)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            padded += batch["audio"].numel() / RATE
            if step == 1 or step % 50 == 0:
                print(f"step {step}: {len(frames)} utterances, loss {loss.item():.2f}")

    heard = {language: loader.stats()[f"{language}/length"] for language in WEIGHTS}
    print(", ".join(f"{language}: {total:.0f} s" for language, total in heard.items()))
    print(f"padding: {1 - sum(heard.values()) / padded:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the recordings")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=1)
    main(parser.parse_args())
