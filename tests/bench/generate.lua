-- Posts varied prompts, and counts completed and rejected requests separately.
-- wrk -t1 -c1000 -d60s --timeout 120s -s tests/bench/generate.lua http://127.0.0.1:8080

local instructions = { "Tell me about", "Write a few lines on", "What is surprising about", "Teach a child about" }
local subjects = { "tides", "bread", "glaciers", "jazz", "chess", "reefs", "bridges", "bees", "tea", "sleep", "maps" }
local countries = { "Peru", "Japan", "Kenya", "Norway", "Canada", "India", "Spain", "Fiji", "Egypt" }
local threads = {}

completed, rejected, other, tokens = 0, 0, 0, 0

local function choose_random(list)
  return list[math.random(#list)]
end

function setup(thread)
  table.insert(threads, thread)
  thread:set("seed", os.time() + #threads)
end

function init()
  math.randomseed(seed)
end

function request()
  local prompt = string.format(
    "%s %s in %s around %d.",
    choose_random(instructions), choose_random(subjects), choose_random(countries), math.random(1500, 2020)
  )
  return wrk.format("POST", "/generate", nil, string.format('{"prompt": "%s", "max_tokens": 48}', prompt))
end

function response(status, _, body)
  if status == 200 then
    completed = completed + 1
    tokens = tokens + tonumber(body:match('"completion_tokens":%s*(%d+)'))
  elseif status == 503 then
    rejected = rejected + 1
  else
    other = other + 1
  end
end

function done(summary)
  local function sum_threads(name)
    local sum = 0
    for _, thread in ipairs(threads) do
      sum = sum + thread:get(name)
    end
    return sum
  end
  local errors = summary.errors
  print(string.format(
    "200: %d, 503: %d, other: %d, socket errors: %d, tokens/s: %.1f",
    sum_threads("completed"), sum_threads("rejected"), sum_threads("other"),
    errors.connect + errors.read + errors.write + errors.timeout, sum_threads("tokens") / (summary.duration / 1e6)
  ))
end
