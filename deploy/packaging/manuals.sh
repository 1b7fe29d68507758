#!/usr/bin/env bash
# manuals.sh BIN OUT: writes a man page for each program and each of its commands, from their --help.
set -euo pipefail
out=$2
PATH=$(realpath "$1"):$PATH
mkdir -p "$out"

# write_page PROGRAM COMMAND SUMMARY SEE_ALSO
write_page() {
    local name=$1${2:+-$2}
    help2man --no-info --source throng --manual throng --version-string "$("$1" --version | cut -d ' ' -f 2)" \
        --include <(printf '[NAME]\n%s \\- %s\n[SEE ALSO]\n%s\n' "$name" "$3" "$4") "$1${2:+ $2}" |
        sed '/^\.SH EXAMPLES/{n;s/.*/.nf/}' >"$out/$name.1" # Examples keep their lines.
}

write_program_pages() {
    local command summary pages=''
    while read -r command summary; do
        write_page "$1" "$command" "$summary" "$1(1)"
        pages+="${pages:+, }$1-$command(1)"
    done < <("$1" --help | sed -n '/^Commands/,/^$/s/^  //p')
    write_page "$1" '' "$2" "$pages"
}

write_program_pages throngd 'relay encrypted messages between very many clients'
write_program_pages throng 'send and receive through a throng relay'
write_program_pages throng-load 'load and measure a throng relay'
write_page throng-device '' 'run the client for microcontrollers on this machine' 'throng(1)'
