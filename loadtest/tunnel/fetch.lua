-- Fetches a file that is named after its size, and prints the totals as a line of JSON:
--   wrk -t 1 -c 64 -s fetch.lua http://127.0.0.1:8080 -- 40      (or 1500, or 1000000)
function init(args)
    wrk.path = "/" .. args[1]
    local fetch = wrk.format()
    request = function() return fetch end
end

function done(summary, latency)
    local errors = summary.errors
    io.write(string.format('{"requests": %d, "bytes": %.0f, "seconds": %f, "errors": %d, "p99_us": %d}\n',
        summary.requests, summary.bytes, summary.duration / 1e6,
        errors.connect + errors.read + errors.write + errors.status, latency:percentile(99)))
end
