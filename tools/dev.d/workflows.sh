# Part of tools/dev: checks the workflows under .github, and the example of docs/ci.md.

actionlint_packages=(actionlint=1.7.12 shellcheck)

install_actionlint() {
  [ ! -f "$1/.complete" ] || return 0
  rm -rf "$1"
  quietly "install actionlint" "$(find_conda)" create --yes --prefix "$1" \
    --override-channels --channel conda-forge "${actionlint_packages[@]}"
  touch "$1/.complete"
}

lint_workflows() {
  if ! find_conda >/dev/null; then
    say "the workflows are not checked: actionlint comes from conda-forge, and there is no micromamba"
    return
  fi
  local folder
  folder=$cache/actionlint-$(echo "${actionlint_packages[@]}" | digest)
  with_install_lock install_actionlint "$folder"
  (
    cd "$root"
    PATH=$folder/bin:$PATH
    actionlint .github/workflows/*.yml
    # As a local action, so that its inputs are checked against action.yml.
    sed -n '/^```yaml$/,/^```$/{/^```/d;s|OWNER/ppc@.*|./|;p}' docs/ci.md |
      actionlint -stdin-filename .github/workflows/example.yml -
  )
}
