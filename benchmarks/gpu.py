"""Check and race this package on an NVIDIA GPU, within a time budget and with no network.

It runs the GPU tests, trains the digits, compares with PyTorch, and races `torch.compile` in
bfloat16 with each rewrite on and off. A stage's processes compile at once, and are then timed in
turns. Each result is printed and added to `results.jsonl` as it comes. A failure ends nothing else.
"""

import argparse
import asyncio
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import numpy as np
from race import AGREEMENT, ENVIRONMENT

from flax_inception.compiler.rewrites import REWRITES

ROOT = Path(__file__).resolve().parents[1]
WORKER = ROOT / "benchmarks" / "gpu_worker.py"
RIVAL = "torch.compile"
FIELDS = {  # in the order of their stages; only one of the rewrites is for inference too
    "race": [(work, mode) for work in ("train", "infer") for mode in (RIVAL, "all", "plain")],
    "rewrites": [*(("train", f"no-{name}") for name in REWRITES), ("infer", "no-move_pools")],
}
# The most of the budget that a stage takes, for each network. What it leaves goes to later ones.
SHARES = {"checks": 0.25, "race": 0.4, "rewrites": 0.25}
COMPILING = 0.85  # of a race's time, after which it goes on without those who are not ready


class Session:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.start = options, scratch, time.monotonic()
        self.outputs, self.rates, self.failures = {}, {}, 0
        self.environment = {**os.environ, **ENVIRONMENT} | {
            "JAX_PLATFORMS": "cpu" if options.tiny else "cuda,cpu",  # a missing GPU is an error
            "BENCHMARK_MACHINE": json.dumps(
                {"platform": "cpu" if options.tiny else "gpu", "cores": 2}
            ),
            "JAX_COMPILATION_CACHE_DIR": str(scratch / "jax"),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "torch"),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
        }

    def record(self, name, status, **figures):
        self.failures += status != "ok"
        row = {"name": name, "status": status, "at": round(time.monotonic() - self.start)} | figures
        with (self.options.out / "results.jsonl").open("a") as results:
            print(json.dumps(row), file=results)
        print(*(f"{key}={value}" for key, value in row.items()), sep="  ", flush=True)

    @asynccontextmanager
    async def process(self, name, *command):
        """Its errors go to the log. It ends with the context, and so do its own children."""
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": 2**26}
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, **pipes, cwd=ROOT, env=self.environment, process_group=0
        )
        logging = asyncio.create_task(self.log(name, process.stderr))
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.wait([logging, asyncio.create_task(process.wait())], timeout=2)

    async def log(self, name, stream):
        """Copy it as it comes, and give its last line."""
        line = b""
        async for line in stream:
            with (self.options.out / "log.txt").open("ab") as log:
                log.write(f"[{name}] ".encode() + line)
        return line.decode(errors="replace").strip()

    async def check(self, name, deadline, *command):
        """Run a program to its end. The last line that it prints is its summary."""
        try:
            async with self.process(name, *command) as process, asyncio.timeout_at(deadline):
                last = await self.log(name, process.stdout)
                self.record(name, "failed" if await process.wait() else "ok", summary=last)
        except TimeoutError:
            self.record(name, "out of time")

    async def checks(self, deadline):
        jobs = [self.prepare(network, deadline) for network in self.options.networks]
        if "checks" in self.options.stages:
            # Only these files are imported, as others need more packages. `-k gpu` takes the
            # marked tests, and test_gpu.py's cases for a CPU, which a GPU skips.
            files = [p for p in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in p.read_text()]
            digits = ["digits", self.scratch / "digits", *["tiny"] * self.options.tiny]
            jobs.append(self.check("tests", deadline, "-m", "pytest", "-q", "-k", "gpu", *files))
            jobs.append(self.check("digits", deadline, WORKER, *digits))
        await asyncio.gather(*jobs)

    async def prepare(self, network, deadline):
        folder, batch = self.scratch / network, str(self.options.batch)
        await self.check(f"prepare {network}", deadline, WORKER, "prepare", folder, network, batch)
        if "checks" in self.options.stages:
            await self.check(f"compare {network}", deadline, WORKER, "compare", folder)

    async def race(self, network, field, deadline):
        ready_by = deadline - (1 - COMPILING) * (deadline - time.monotonic())
        everyone, turn = asyncio.Barrier(len(field)), asyncio.Lock()

        async def contend(work, mode):
            name, rates = f"{network} {work} {mode}", []
            request = "serve", self.scratch / network, str(self.options.batch), work, mode
            async with self.process(name, WORKER, *request) as process:
                if first := await self.ask(name, process, ready_by):
                    self.outputs[network, work, mode] = np.array(first["output"])
                else:
                    with suppress(ProcessLookupError):  # or it would disturb the others' turns
                        os.killpg(process.pid, signal.SIGKILL)
                await everyone.wait()
                while first and len(rates) <= self.options.rounds:
                    async with turn:
                        process.stdin.write(f"{self.options.turn}\n".encode())
                        if not (reply := await self.ask(name, process, deadline)):
                            return
                    rates.append(reply["rate"])
                if first:  # whose first round only warms up
                    self.report(network, work, mode, rates[1:], reply["memory"])

        await asyncio.gather(*(contend(*each) for each in field))

    async def ask(self, name, process, deadline):
        """Its next reply, or else None, and a record of why."""
        try:
            async with asyncio.timeout_at(deadline):
                if line := await process.stdout.readline():
                    return json.loads(line)
            self.record(name, "failed")
        except TimeoutError:
            self.record(name, "out of time")
        return None

    def report(self, network, work, mode, rates, memory):
        rate = self.rates[network, work, mode] = statistics.median(rates)
        figures = {"images/s": round(rate), "range": [round(min(rates)), round(max(rates))]}
        figures["GiB"], agrees = round(memory / 2**30, 2), True
        for other in RIVAL, "all":
            if other != mode and (key := (network, work, other)) in self.outputs:
                output, reference = self.outputs[network, work, mode], self.outputs[key]
                error = abs(output - reference).max() / abs(reference).max()
                figures[f"error against {other}"] = float(f"{error:.1e}")
                agrees &= error <= AGREEMENT["bfloat16"]
        self.record(f"{network} {work} {mode}", "ok" if agrees else "disagrees", **figures)

    async def run(self):
        budget, end = self.options.budget, self.start + self.options.budget

        def deadline(stage):
            return min(time.monotonic() + SHARES[stage] * budget, end)

        await self.checks(deadline("checks"))
        for stage in filter(self.options.stages.__contains__, FIELDS):
            for network in self.options.networks:
                if time.monotonic() < end:
                    await self.race(network, FIELDS[stage], deadline(stage))
                else:
                    self.record(f"{network} {stage}", "out of time")

    def print_table(self):
        print(f"\n| network | work | contender | images/s | over {RIVAL} | over all rewrites |")
        print("|---|---|---|--:|--:|--:|")
        for key, rate in sorted(self.rates.items()):
            others = (self.rates.get((*key[:2], other)) for other in (RIVAL, "all"))
            ratios = (f"{rate / other:.2f}" if other else "" for other in others)
            print("|", " | ".join([*key, f"{rate:,.0f}", *ratios]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help="googlenet_torchvision and inception_v3")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu"), help="for results and the log"
    )
    parser.add_argument("--budget", type=float, default=570, help="in seconds")
    parser.add_argument("--stages", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--batch", type=int, help="256")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turn", type=float, default=0.3, help="the least seconds of a turn")
    parser.add_argument("--tiny", action="store_true", help="the same flow on a CPU, with LeNet")
    options = parser.parse_args()
    networks = ["lenet"] if options.tiny else ["googlenet_torchvision", "inception_v3"]
    options.networks = options.networks or networks
    options.batch = options.batch or (4 if options.tiny else 256)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(options, Path(scratch))
        asyncio.run(session.run())
    if session.rates:
        session.print_table()
    if session.failures:
        sys.exit(f"{session.failures} did not succeed. See {options.out / 'log.txt'}.")


if __name__ == "__main__":
    main()
