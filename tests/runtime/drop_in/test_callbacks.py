"""The same callbacks on diffusers' pipelines and on ours."""

import threading

import pytest
import torch
from diffusers.callbacks import IPAdapterScaleCutoffCallback, SDCFGCutoffCallback, SDXLCFGCutoffCallback

from ait_diffusion.runtime.errors import RequestError
from tests.runtime.drop_in.test_calls import use
from tests.support.twins import SIZE, assert_same, differ
from tests.support.workflows import photo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_they_read_the_same_in_every_step(sd):
    seen = {}

    def record(pipe, step, timestep, tensors):
        state = (
            step,
            int(timestep),
            pipe.num_timesteps,
            pipe.guidance_scale,
            pipe.scheduler.timesteps.tolist(),
        )
        seen.setdefault(pipe, []).append((state, dict(tensors)))
        return tensors

    names = ["latents", "prompt_embeds", "negative_prompt_embeds"]
    assert_same(
        sd.pair(), ["a", "b", "c"], callback_on_step_end=record, callback_on_step_end_tensor_inputs=names
    )
    for theirs, ours in zip(*seen.values(), strict=True):
        assert theirs[0] == ours[0]
        torch.testing.assert_close(ours[1], theirs[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["PNDMScheduler", "HeunDiscreteScheduler"])
def test_the_older_callback_is_called_as_often(sd, name):
    calls = []
    assert_same(
        use(sd.pair(), name),
        callback=lambda step, t, x: calls.append((step, int(t), x.shape)),
        callback_steps=1,
    )
    assert len(calls) == 8 and calls[:4] == calls[4:]


@pytest.mark.parametrize("name", ["UniPCMultistepScheduler", "DDIMScheduler"])
def test_they_change_latents_in_place_embeddings_and_guidance(sd, name):
    def change(pipe, step, _, tensors):
        tensors["latents"][0] *= 0.9
        pipe._guidance_scale -= 1
        return tensors | ({"prompt_embeds": tensors["prompt_embeds"].flip(0)} if step == 1 else {})

    pair = use(sd.pair(), name, **{"clip_sample": True} if name == "DDIMScheduler" else {})
    hooks = dict(callback_on_step_end=change, callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"])
    assert differ(assert_same(pair, ["a", "b"], **hooks), assert_same(pair, ["a", "b"]))


def test_diffusers_own_callbacks_cut_guidance_and_the_ip_adapter_off(sd, xl):
    cutoff = dict(cutoff_step_ratio=None, cutoff_step_index=1)
    assert_same(sd.pair(), callback_on_step_end=SDCFGCutoffCallback(**cutoff))
    assert_same(xl.pair(), callback_on_step_end=SDXLCFGCutoffCallback(**cutoff))
    pair, callback = sd.pair(image_prompt=True), IPAdapterScaleCutoffCallback(**cutoff)
    whole = assert_same(pair, ip_adapter_image=photo())
    assert differ(assert_same(pair, ip_adapter_image=photo(), callback_on_step_end=callback), whole)
    pair[0].set_ip_adapter_scale(1.0)


def test_they_interrupt_and_the_next_call_is_whole(sd):
    def stop(pipe, step, _, tensors):
        pipe._interrupt = step == 1
        return tensors

    pair = use(sd.pair(), "EulerAncestralDiscreteScheduler")
    assert differ(assert_same(pair, callback_on_step_end=stop), assert_same(pair))


def test_another_thread_interrupts_a_call_that_has_no_callback(sd, monkeypatch):
    _, pipe = sd.pair()
    steps, step = [], pipe.step

    def step_and_press_stop(jobs):
        steps.append(step(jobs))
        (button := threading.Thread(target=setattr, args=(pipe, "_interrupt", True))).start()
        button.join()

    monkeypatch.setattr(pipe, "step", step_and_press_stop)
    assert len(pipe("a cat", **SIZE).images) == len(steps) == 1


def test_a_callbacks_own_error_is_raised_as_it_is_and_its_mistakes_are_named(sd):
    _, pipe = sd.pair()

    def fail(*_):
        raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match=r"^mine$"):
        pipe("a", callback_on_step_end=fail, **SIZE)
    for callback, message in [
        (lambda *_: None, "must return its dictionary"),
        (lambda *_: {"latents": torch.zeros(1, 4, 2, 2)}, r"must be \[1, 4, 6, 8\]"),
        (lambda *_: {"add_text_embeds": torch.zeros(2, 4)}, "does not take"),
    ]:
        with pytest.raises(RequestError, match=message):
            pipe("a", callback_on_step_end=callback, **SIZE)
    with pytest.raises(RequestError, match=r"(?s)cannot have mask.*takes latents"):
        pipe("a", callback_on_step_end=fail, callback_on_step_end_tensor_inputs=["mask"])
