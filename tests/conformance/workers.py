"""Running checks in processes that may crash, hang or grow, without losing the others."""

import multiprocessing
import queue
import resource
import sys
import threading

from conformance.outcomes import Outcome, run_check

_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


def _serve(connection, load_checks, most_bytes):
    checks = load_checks()
    connection.send(list(checks))
    while True:
        key = connection.recv()
        outcome = run_check(key, checks[key])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT
        connection.send((outcome, peak > most_bytes))


class Worker:
    """A process that is started when needed, and replaced when it dies or grows too large."""

    def __init__(self, load_checks, most_bytes, timeout):
        self._arguments, self._timeout = (load_checks, most_bytes), timeout
        self._process = None

    def start(self):
        """Returns the keys of all checks."""
        # JAX does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        theirs.close()
        return self._connection.recv()

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def run(self, key):
        if self._process is None:
            self.start()
        try:
            self._connection.send(key)
            if self._connection.poll(self._timeout):
                outcome, is_too_large = self._connection.recv()
                if is_too_large:
                    self.stop()
                return outcome
            detail = f"no result after {self._timeout} s"
        except (EOFError, OSError):
            self._process.join()
            detail = f"the process ended with status {self._process.exitcode}"
        self.stop()
        return Outcome(*key, "crash", detail)


def run_all(workers, keys):
    """Yields outcomes as they come. The modes of an entry share a worker and so its executables."""
    groups = {}
    for key in keys:
        groups.setdefault(key[:2], []).append(key)
    waiting, finished = iter(list(groups.values())), queue.SimpleQueue()

    def drain(worker):
        try:
            for group in waiting:
                for key in group:
                    finished.put(worker.run(key))
        except Exception as error:
            finished.put(error)

    for worker in workers:
        threading.Thread(target=drain, args=(worker,), daemon=True).start()
    for _ in keys:
        if isinstance(outcome := finished.get(), Exception):
            raise RuntimeError("A worker could not start. Its own error is above.") from outcome
        yield outcome
