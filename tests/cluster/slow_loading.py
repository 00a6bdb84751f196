"""The built-in runner on a slow disk."""

import time

from worker.models import loading
from worker.paddle_runner import PaddleRunner

LOAD_S = 3


class SlowLoadingRunner(PaddleRunner):
    def __init__(self, context):
        add = loading._Progress.add

        def add_slowly(progress, written_bytes):
            time.sleep(LOAD_S * written_bytes / progress._total)
            add(progress, written_bytes)

        loading._Progress.add, loading.REPORT_EVERY_S = add_slowly, LOAD_S / 10
        super().__init__(context)
