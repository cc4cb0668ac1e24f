from trackmerge.cli import main

main(prog_name="trackmerge")
