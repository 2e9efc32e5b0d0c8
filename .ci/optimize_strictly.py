"""`onnxweld optimize`, which also fails if the check did not pass as a whole, or if it cost a rewrite."""

import json
import subprocess
import sys

done = subprocess.run(["onnxweld", "optimize", "--json", *sys.argv[1:]], stdout=subprocess.PIPE)
if done.returncode:
    sys.exit(done.returncode)
report = json.loads(done.stdout)
if (status := report["verification"]["status"]) != "passed" or report["rejections"]:
    sys.exit(f"{status}, with {len(report['rejections'])} rejections")
