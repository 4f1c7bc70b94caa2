"""The idle timer, on trio's simulated clock."""

import trio
import trio.testing

from thinkroute.actors.loop import running_loop
from thinkroute.actors.timer import IdleTimer


def test_it_rings_after_each_silence_until_it_is_cancelled():
    rings = []

    async def main():
        def ring():
            rings.append(trio.current_time())
            if len(rings) == 3:
                timer.cancel()

        timer = IdleTimer(running_loop(), 10, ring)
        for pause in (6, 6, 15):
            await trio.sleep(pause)
            timer.touch()
        await trio.sleep(100)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert rings == [22, 37, 47]
