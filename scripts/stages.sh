# shellcheck shell=bash
# Runs the slow parts of scripts/setup and scripts/demo. If STAGES is set, to the number of stages
# in all, each shows its progress. Otherwise a stage prints its title, and the rest only if it fails.

clock() { printf '%d:%02d' $((SECONDS / 60)) $((SECONDS % 60)); }

# Copies a tool's lines with the time before each. Some work, such as linking, prints nothing for
# minutes, so a silence of STAGE_PATIENCE seconds gets a line too.
follow() {
  local part line='' status
  while true; do
    status=0
    IFS= read -r -t "${STAGE_PATIENCE:-10}" part || status=$?
    line+=$part
    if [ "$status" -gt 128 ]; then
      printf '  %5s  still working\n' "$(clock)"
      continue
    fi
    # uv ends with a line for each package that it has installed or replaced.
    [[ -z $line || $line = ' '[-+~]' '* ]] || printf '  %5s  %s\n' "$(clock)" "$line"
    [ "$status" -eq 0 ] || return 0
    line=''
  done
}

# announce NUMBER TITLE
announce() { echo "${STAGES:+[$1/$STAGES] }$2" >&2; }

# stage NUMBER TITLE COMMAND...
stage() {
  local output
  announce "$1" "$2"
  if [ -n "${STAGES:-}" ]; then
    "${@:3}" 2>&1 | follow >&2 && return
  else
    output=$("${@:3}" 2>&1) && return
    echo "$output" >&2
  fi
  echo "This failed: $2" >&2
  return 1
}
