# shellcheck shell=bash
# A benchmark's table, from the results of its rounds. Those are files in $work, with a line for each round.

# median FILE [COLUMN]
# shellcheck disable=SC2154 # the benchmark sets it
median() { cut -d' ' -f"${2:-1}" "$work/$1" | sort -g | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)] }'; }

# row LABEL FIRST SECOND RATIO TARGET
row() { printf '%-58s %10s %10s %7s  %s\n' "$@"; }

# ratio A B: A over B.
ratio() { awk -v a="$1" -v b="$2" 'BEGIN { printf "%.2fx", a / b }'; }

# compare LABEL FIRST SECOND TARGET: a row with the first over the second.
compare() { row "$1" "$2" "$3" "$(ratio "$2" "$3")" "$4"; }
