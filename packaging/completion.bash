# shellcheck shell=bash
# Completion for braid. The words come from --help, so they cannot fall behind the command.

_braid() {
    local current=${COMP_WORDS[COMP_CWORD]} command=${COMP_WORDS[1]} words='' word
    COMPREPLY=()
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word == -- ]] && return
    done
    if ((COMP_CWORD == 1)); then
        words="--help --version $("$1" --help 2>/dev/null | sed -nE 's/^  ([a-z]+)  .*/\1/p')"
    elif [[ $current == -* ]]; then
        words=$("$1" "$command" --help 2>/dev/null | sed -nE 's/^  (-., |    )(--[a-z_-]+).*/\2/p')
    elif [[ $command == logs || $command == stop ]]; then
        words=$("$1" logs --list 2>/dev/null | cut -d ' ' -f 1)
    elif ((COMP_CWORD == 2)) && [[ $command == bench || $command == plan ]]; then
        words="all_reduce all_gather reduce_scatter broadcast reduce alltoall gather scatter"
        [[ $command == bench ]] && words+=" tensor_parallel pipeline_parallel expert_parallel"
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _braid braid
