from onnxweld.cli import main

main()
