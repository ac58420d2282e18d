from shiftbench.cli import main

main()
