"""A request to latents: prompts, input images, the schedule and the denoising loop."""
