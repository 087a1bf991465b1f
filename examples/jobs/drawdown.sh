#!/bin/sh
# The worst drawdown in each column of a price table, with its dates, by curl and jq.
# Rows are oldest first.
#   sh drawdown.sh [PRICES.csv]
set -eu
script_directory=$(dirname "$0")
url=${OPSERVE_URL:-http://127.0.0.1:8000}
send_request() { curl --silent --show-error -H "Authorization: Bearer ${OPSERVE_API_KEY:-}" "$@"; }
check='if .error then .error + "\n" | halt_error(1) else . end'

stored=$(send_request -X PUT "$url/v1/graphs/drawdown" --data-binary "@$script_directory/drawdown.json")
printf %s "$stored" | jq "$check | empty"

response=$(send_request "$url/v1/graphs/drawdown" -F "prices=@${1:-$script_directory/prices.csv}")
printf %s "$response" | jq --raw-output "$check"'
    | .tables[0] as {$columns, $labels} | ($labels.Date // $labels.date // first($labels[]) // []) as $dates
    | [.outputs[].data] as [$peak, $drawdown, $worst, $from, $to]
    | $columns | keys[] as $i
    | [$columns[$i], $worst[$i], ($from[$i], $to[$i] | $dates[.] // .)] | @tsv'
