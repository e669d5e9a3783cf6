#include "tests/server/support/server_fixture.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/server/support/http.h"
#include "tests/server/support/messages.h"

namespace shardplan {

double Samples::Sum(absl::string_view name,
                    const std::vector<std::string>& labels) const {
  const std::string prefix = absl::StrCat(name, "{");
  double total = 0;
  bool found = false;
  for (auto entry = by_series.lower_bound(prefix);
       entry != by_series.end() && absl::StartsWith(entry->first, prefix);
       ++entry) {
    if (std::all_of(labels.begin(), labels.end(), [&](const std::string& l) {
          return absl::StrContains(entry->first, l);
        })) {
      total += entry->second;
      found = true;
    }
  }
  EXPECT_TRUE(found) << "no series " << name << testing::PrintToString(labels);
  return total;
}

void ServerFixture::Start(const std::vector<std::string>& flags) {
  channel_.reset();
  auto server = ServerProcess::Start(flags);
  ASSERT_TRUE(server.ok()) << server.status();
  server_ = *std::move(server);
#ifndef __SANITIZE_ADDRESS__  // Which reserves terabytes.
  const rlimit cap = {2'000'000'000, 2'000'000'000};
  ASSERT_EQ(prlimit(server_->pid(), RLIMIT_AS, &cap, nullptr), 0);
#endif
  channel_ = std::make_unique<Channel>(server_->address());
}

void ServerFixture::TearDown() {
  channel_.reset();
  if (server_ == nullptr) return;
  // A crash, a leak or undefined behaviour shows here.
  EXPECT_EQ(server_->Stop(), 0);
}

void ServerFixture::ExpectRefused(const std::string& request,
                                  absl::StatusCode code,
                                  absl::string_view field,
                                  absl::string_view detail) const {
  const absl::Status alone = Call(kInferSpmd, request).status();
  ExpectError(alone, code, field, detail);

  const std::string good = MatmulBytes();
  const auto batch = FromReply<v1::BatchInferSpmdResponse>(
      Call(kBatchInferSpmd, BatchBytes({good, request, good})));
  ASSERT_EQ(batch.results_size(), 3);
  EXPECT_TRUE(batch.results(0).has_response());
  EXPECT_EQ(AsReply(batch.results(1)).status(), alone);
  EXPECT_TRUE(AsReply(batch.results(2)) == AsReply(batch.results(0)));
}

Samples ServerFixture::Scrape() const {
  const std::string text = HttpGet(server_->metrics_address(), "/metrics").body;
  Samples samples;
  for (const absl::string_view line :
       absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    if (line[0] == '#') continue;
    const size_t space = line.rfind(' ');
    double& value = samples.by_series[std::string(line.substr(0, space))];
    EXPECT_TRUE(absl::SimpleAtod(line.substr(space + 1), &value)) << line;
  }
  return samples;
}

Samples ServerFixture::ScrapeUntil(
    absl::FunctionRef<bool(const Samples&)> condition) const {
  // Only there to turn a hang into a failure.
  const absl::Time give_up = absl::Now() + absl::Minutes(3);
  while (true) {
    Samples samples = Scrape();
    if (condition(samples)) return samples;
    if (samples.by_series.empty() || absl::Now() > give_up) {
      ADD_FAILURE() << "the metrics never reached the expected state";
      return samples;
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
}

}  // namespace shardplan
