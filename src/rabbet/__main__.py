from rabbet._cli.main import main

main()
