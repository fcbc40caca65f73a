-- wrk URL -- BODY_FILE "PATH ..." [HEADER VALUE]...   Posts the body to the paths in turn, and prints a line of JSON.

function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
  for i = 3, #args, 2 do
    wrk.headers[args[i]] = args[i + 1]
  end
  local requests, turn = {}, 0
  for path in args[2]:gmatch("%S+") do
    wrk.path = path
    requests[#requests + 1] = wrk.format()
  end
  if #requests > 1 then -- otherwise wrk repeats its one request without calling Lua
    request = function()
      turn = turn % #requests + 1
      return requests[turn]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"answered": %d, "refused": %d, "broken": %d, "microseconds": %d, "p99": %d}',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration, latency:percentile(99)
  ))
end
