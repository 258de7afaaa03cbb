# Part of tools/dev: a virtual environment with the frameworks that tests/frameworks compares ppc
# with. It borrows PyTorch and pytest from the project's environment. Sets $frameworks.
install_frameworks() {
  local requirements=$root/tests/frameworks/requirements.txt
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  frameworks=$cache/frameworks-$(digest "$requirements" - <<<"$prefix")
  [ ! -f "$frameworks/.complete" ] || return 0
  say "installing the training frameworks into $frameworks (once)"
  rm -rf "$frameworks"
  quietly "make a virtual environment" "$prefix/bin/python" -m venv "$frameworks"
  echo "import site; site.addsitedir('$("$prefix/bin/python" -c "$packages")')" \
    >"$("$frameworks/bin/python" -c "$packages")/project.pth"
  DS_ACCELERATOR=cpu quietly "install tests/frameworks/requirements.txt" \
    "$frameworks/bin/python" -m pip install --requirement "$requirements"
  touch "$frameworks/.complete"
}
