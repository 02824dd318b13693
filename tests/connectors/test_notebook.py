"""The package in a real Jupyter kernel: progress, interrupting, and the form of a result."""

from jupyter_client.manager import run_kernel
from package_support import ENDLESS
from support import DEADLINE_SECONDS


def test_progress_an_interrupt_and_a_table():
    with run_kernel() as kernel:

        def run(code, watch=lambda message: None):
            shown = []

            def keep(message):
                shown.append(message)
                watch(message)

            kernel.execute_interactive(code, output_hook=keep, timeout=DEADLINE_SECONDS)
            return shown

        def interrupt_at_progress(message):
            if message["msg_type"] == "display_data":
                assert message["content"]["data"]["text/plain"].startswith("Running")
                kernel.parent.interrupt_kernel()

        run("import flightx; fx = flightx.start()")
        shown = run(f"fx.sql({ENDLESS!r}).to_arrow()", interrupt_at_progress)
        last = {message["msg_type"]: message["content"] for message in shown}
        assert last["error"]["ename"] == "KeyboardInterrupt"
        assert last["update_display_data"]["data"] == {}

        shown = run("fx.sql('SHOW QUERIES')")
        [result] = [it["content"]["data"] for it in shown if it["msg_type"] == "execute_result"]
        assert "<td>cancelled</td>" in result["text/html"] and "cancelled" in result["text/plain"]
