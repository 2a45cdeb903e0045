"""Drives a Jupyter kernel. test_processes.py runs it, to keep ZeroMQ out of the test process."""

import textwrap

from jupyter_client.manager import start_new_kernel

TIMED = """
    x = torch.ones(3).cuda()
    engine = torch.gingham.backend.engine
    y = %time x + 1
    assert not engine.tape and y.is_cuda
    %time z = y * 2
    assert not engine.tape and z.tolist() == [4] * 3
    before = gingham.stats().launches
    %timeit -n 5 -r 1 x * 3
    assert gingham.stats().launches == before + 5
"""


def main():
    setup = """
        %reload_ext gingham
        import gingham, torch
        device = "cuda"
        model = torch.nn.Linear(4, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        def step():
            optimizer.zero_grad()
            loss = model(torch.ones(2, 4, device=device)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()
    """
    manager, client = start_new_kernel()

    def run(cell, interrupt=False):
        def watch(message):
            if interrupt and message["msg_type"] == "stream":
                manager.interrupt_kernel()

        reply = client.execute_interactive(textwrap.dedent(cell), output_hook=watch, timeout=200)
        return reply["content"].get("ename")

    try:
        for _ in range(2):
            assert run(setup) is None
            assert run("step(); print(flush=True)\nwhile True: step()", True) == "KeyboardInterrupt"
            assert run("assert [step() for _ in range(30)][-1] < 1e-6") is None
        assert run(TIMED) is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
