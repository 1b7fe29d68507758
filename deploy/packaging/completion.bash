# Bash completion for throng's programs. It reads their --help, so it is never out of date.
# shellcheck shell=bash

_throng() {
    local program=$1 current=$2 commands command='' word words
    commands=$("$program" --help 2>/dev/null | sed -n '/^Commands/,/^$/s/^  \([a-z-]*\) .*/\1/p')
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ -n $word && $'\n'$commands$'\n' == *$'\n'"$word"$'\n'* ]]; then
            command=$word
            break
        fi
    done
    local help
    help=$("$program" ${command:+"$command"} --help 2>/dev/null | sed -n '/^Options/,/^$/p')
    COMPREPLY=()
    if [[ $current == -* ]]; then
        words=$(sed -n 's/^  \(-., \)\?\(--[a-z-]*\).*/\2/p' <<<"$help")
    elif [[ $3 == -* ]] && grep -qE -- "^  (-., )?$3(, --[a-z-]+)? [A-Z]" <<<"$help"; then
        return # A flag's value: leave it to file names.
    elif [[ -z $command ]]; then
        words=$commands
    else
        return
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _throng throngd throng throng-device throng-load
