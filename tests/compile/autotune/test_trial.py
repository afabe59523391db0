"""What the autotuners accept as a right result, and what they remember."""

from ait_diffusion.compile.autotune.candidates import candidates
from ait_diffusion.compile.autotune.choices import ChoiceCache
from ait_diffusion.compile.autotune.trial import Trial
from tests.compile.kernels.shapes import H100, SIGNATURES


def test_a_wrong_candidate_does_not_match():
    signature = SIGNATURES["linear"]
    trial, (library, *_) = Trial(signature, "cpu"), candidates(signature.op, H100, signature.empty_args())

    def one_element_off(**args):
        y = library(**args)
        y[-1, -1, -1, -1] += 1
        return y

    assert trial.matches(library)
    assert not trial.matches(one_element_off)
    assert not trial.matches(lambda **args: library(**args | {"bias": None}))


def test_what_the_kernels_cannot_do_is_left_to_the_libraries():
    conv, attention = SIGNATURES["conv with residual"].empty_args(), SIGNATURES["attention 64"].empty_args()
    for op, args in (("conv", conv | {"stride": 2}), ("attention", attention | {"causal": True})):
        assert {option.kind for option in candidates(op, H100, args)} == {"library"}


def test_an_output_that_was_not_written_does_not_match_even_in_recycled_memory():
    signature = SIGNATURES["layer norm"]
    trial, outputs = Trial(signature, "cpu"), []
    assert not trial.matches(lambda x, **_: outputs.append(x.new_empty(x.shape)) or outputs[0])
    assert outputs[0].isnan().all()


def test_a_choice_is_remembered_for_its_problem_gpu_and_toolchain_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path))
    signature = SIGNATURES["linear"]
    options = candidates(signature.op, H100, signature.empty_args())
    ChoiceCache("H100", "v1").put(signature, options[3])
    assert ChoiceCache("H100", "v1").get(signature, options) is options[3]
    assert ChoiceCache("H100", "v1").get(signature, options[:3]) is None
    assert ChoiceCache("H100", "v1").get(SIGNATURES["gelu"], options) is None
    assert ChoiceCache("A100", "v1").get(signature, options) is None
    assert ChoiceCache("H100", "v2").get(signature, options) is None
