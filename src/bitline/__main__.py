from bitline.cli.main import main

main()
