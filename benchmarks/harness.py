"""Interleaved timing of jobs, some in a peer's own Python. It uses only the standard library."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def time_job(job):
    """Return the seconds that one call of `job` takes."""
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def measure_median_seconds(jobs, round_count):
    """Return each job's median seconds after one warm-up. Jobs alternate, so they share noise."""
    seconds = {name: [] for name in jobs}
    for _ in range(round_count + 1):
        for name, job in jobs.items():
            time.sleep(0.05)  # lets the previous job's threads stop spinning
            seconds[name].append(time_job(job))
    return {name: statistics.median(samples[1:]) for name, samples in seconds.items()}


def serve_peer_requests(prepare_job, *functions):
    """In the peer's process, execute the calls that arrive as JSON lines on standard input."""
    jobs, responses, sys.stdout = [], sys.stdout, sys.stderr
    handlers = {function.__name__: function for function in functions}
    handlers["prepare"] = lambda **arguments: jobs.append(prepare_job(**arguments)) or len(jobs) - 1
    handlers["run"] = lambda job_index: jobs[job_index]() and None
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(handlers[name](**arguments)), file=responses, flush=True)


class Peer:
    """A process of the interpreter `python` that runs `module`, which serves peer requests."""

    def __init__(self, python, module):
        self._process = subprocess.Popen(
            [Path(python).absolute() if Path(python).exists() else python, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=CHECKOUT,
        )

    def call(self, name, **arguments):
        print(json.dumps([name, arguments], default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def prepare_job(self, **arguments):
        """Return a function that runs, in the peer, the job that `arguments` describe."""
        job_index = self.call("prepare", **arguments)
        return lambda: self.call("run", job_index=job_index)

    def close(self):
        self._process.communicate()


def run_command(*arguments, python_arguments=("-m", "gluon_car")):
    """Run gluon-car as a process. Return its output, its seconds and its peak memory in MB.

    `python_arguments` start it. A small monitor process is its parent,
    because a child's peak memory starts at its parent's.
    """
    monitor = (
        "import resource, subprocess, sys, time; start_time = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True);"
        "print(time.perf_counter() - start_time,"
        " resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, *python_arguments, *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-c", monitor, *command], capture_output=True, text=True, check=False
    )
    if process.returncode:
        sys.exit(process.stderr)
    output, _, usage = process.stdout.rstrip().rpartition("\n")
    seconds, kilobytes = map(float, usage.split())
    return output, seconds, kilobytes / 1024


def sample_paths_evenly(directory, pattern, count):
    """Return `count` absolute paths, evenly spaced among the sorted matches of `pattern`."""
    paths = sorted(Path(directory).absolute().glob(pattern))
    return [paths[index * len(paths) // count] for index in range(count)]
