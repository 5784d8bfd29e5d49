"""Where the video and its references lie among WanVideoWrapper's tokens in a forward pass."""

from collections.abc import Mapping
from typing import Any

from ..core.layout import Layout


def video_layout(model: Any, inputs: Mapping[str, Any]) -> Layout:
    """References, the latent, references and poses, padding, and S2V's earlier frames."""
    (_, frames, height, width), (_, high, wide) = inputs["x"][0].shape, model.patch_size
    first, last = _made_frames(model, inputs, frames)
    before, after = (
        sum(x.shape[-3] * (x.shape[-2] // high) * (x.shape[-1] // wide) for x in latents)
        for latents in (_leading(model, inputs), _trailing(inputs))
    )
    frame = (height // high) * (width // wide)
    start, stop = before + first * frame, before + last * frame
    end = before + frames * frame + after
    padded = end + max(0, int(inputs.get("seq_len", 0)) - frames * frame)
    motion = (padded, padded + packed_motion_tokens(inputs.get("s2v_ref_motion")))
    return Layout(start, stop, references=((0, start), (stop, end), motion))


def packed_motion_tokens(motion: Any) -> int:
    """What S2V makes of 19 earlier frames, in ComfyUI's model too: the older, the coarser."""
    if motion is None:
        return 0
    height, width = motion.shape[-2:]
    return sum(n * (height // side) * (width // side) for n, side in ((1, 2), (1, 4), (4, 8)))


def _trailing(inputs: Mapping[str, Any]) -> list[Any]:
    """The latents that the model puts after the video, each [..., frames, height, width]."""
    done, scail = inputs.get("current_step_percentage", 0), inputs.get("scail_input") or {}
    found = [inputs.get("attn_cond")]
    reference = inputs.get("s2v_ref_latent")
    found.append(inputs.get("phantom_ref") if reference is None else reference)
    dancer = inputs.get("sdancer_input")
    if dancer is not None and dancer["start_percent"] <= done <= dancer["end_percent"]:
        found += [inputs["x"][0][:, :1]] * 2  # its first frame, and the pose in that
    poses = scail.get("pose_latent")
    if poses is not None and scail["pose_start_percent"] <= done <= scail["pose_end_percent"]:
        found.append(poses)
    return [x for x in found if x is not None]


def _leading(model: Any, inputs: Mapping[str, Any]) -> list[Any]:
    """The latents that the model puts before the video, each [..., frames, height, width]."""
    found = []
    if inputs.get("fun_ref") is not None and model.ref_conv is not None:
        found.append(inputs["fun_ref"].unsqueeze(-3))
    if (earlier := (inputs.get("dual_control_input") or {}).get("prev_latent")) is not None:
        found.append(earlier)
    name = "ref_latent_neg" if inputs.get("is_uncond") else "ref_latent_pos"
    done = inputs.get("current_step_percentage", 0)
    for given in filter(None, (inputs.get("scail_input"), inputs.get("one_to_all_input"))):
        is_given = given.get(name) is not None
        if is_given and given["ref_start_percent"] <= done <= given["ref_end_percent"]:
            found.append(inputs["x"][0][:, :1])
    return found


def _made_frames(model: Any, inputs: Mapping[str, Any], frames: int) -> tuple[int, int]:
    """The sampler joins some references to the latent. VACE's is optional, but nothing shows
    whether it is there."""
    is_led = ("vace_data", "wananim_pose_latents", "wananim_face_pixel_values")
    first = inputs.get("num_memory_frames") or int(any(inputs.get(x) is not None for x in is_led))
    last = frames
    if inputs.get("camera_embed") is not None:  # ReCamMaster's source video
        last = frames // 2
    elif getattr(model, "rope_func", None) == "mocha":  # the source, a mask, one or two references
        last = frames // 2 - 1
    elif inputs.get("humo_audio") is not None and inputs.get("y"):  # its mask marks the references
        last -= int((inputs["y"][0][0, :, 0, 0] == 1).flip(0).cumprod(0).sum())
    return (first, last) if first < last else (0, frames)
