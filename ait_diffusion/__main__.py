from ait_diffusion.cli import main

main(prog_name="ait-diffusion")
