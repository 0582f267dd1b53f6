from flowsiege.cli import main

main()
