from trainexport.cli import main

main()
