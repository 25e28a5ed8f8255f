from fp8convert.cli.app import app

app(prog_name="fp8convert")
