from gluon_car.cli import main

main()
