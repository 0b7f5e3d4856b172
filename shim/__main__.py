from shim.cli.main import app

app(prog_name="shim")
