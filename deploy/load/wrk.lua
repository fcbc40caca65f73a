-- Sends one body of random rows as fast as the server takes it, and fails if any request does.
--
--   wrk -t1 -c64 -d30s --latency -s deploy/load/wrk.lua URL/ffn?module=NAME -- D_MODEL [ROWS [binary|json]]
--
-- The key is read from GATEDFFN_API_KEY.
local ffi = require("ffi")

local encodings = {}

function encodings.json(width, rows)
  local lists = {}
  for row = 1, rows do
    local numbers = {}
    for column = 1, width do
      numbers[column] = string.format("%.8g", 2 * math.random() - 1)
    end
    lists[row] = "[" .. table.concat(numbers, ",") .. "]"
  end
  return "application/json", '{"x":[' .. table.concat(lists, ",") .. "]}"
end

-- safetensors: the header's length in 8 bytes, the header in JSON, then the data.
function encodings.binary(width, rows)
  local bytes = 4 * rows * width
  local header = string.format('{"x":{"dtype":"F32","shape":[%d,%d],"data_offsets":[0,%d]}}', rows, width, bytes)
  header = header .. string.rep(" ", -#header % 8)
  local data = ffi.new("float[?]", rows * width)
  for index = 0, rows * width - 1 do
    data[index] = 2 * math.random() - 1
  end
  local length = ffi.string(ffi.new("uint64_t[1]", #header), 8)
  return "application/x-safetensors", length .. header .. ffi.string(data, bytes)
end

function init(args)
  local width, rows, encode = tonumber(args[1]), tonumber(args[2] or 1), encodings[args[3] or "binary"]
  if not (width and rows and encode) then
    io.stderr:write("after the URL, give: -- D_MODEL [ROWS [binary|json]]\n")
    os.exit(2)
  end
  local key = os.getenv("GATEDFFN_API_KEY")
  wrk.method = "POST"
  wrk.headers["Authorization"] = key and "Bearer " .. key
  wrk.headers["Content-Type"], wrk.body = encode(width, rows)
end

-- wrk counts errors in its rate, and would exit with 0 if there were nothing else.
function done(summary)
  local errors = summary.errors
  local failed = errors.status + errors.connect + errors.read + errors.write + errors.timeout
  if failed > 0 or summary.requests == 0 then
    io.stderr:write(string.format("%d failures in %d requests\n", failed, summary.requests))
    os.exit(1)
  end
end
