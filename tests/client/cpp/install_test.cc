#include <filesystem>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/server_process.h"
#include "tests/support/subprocess.h"

namespace shardplan {
namespace {

TEST(InstallTest, OutsideProjectAndCliCallTheServer) {
  std::string scratch = testing::TempDir() + "shardplan-install-XXXXXX";
  ASSERT_NE(mkdtemp(scratch.data()), nullptr);
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(scratch); };
  const std::string prefix = scratch + "/prefix";
  const std::string build = scratch + "/build";

  // The compiler and flags carry over, so that a sanitized library links.
  const std::vector<std::string> steps[] = {
      {SHARDPLAN_CMAKE, "--install", SHARDPLAN_BUILD_DIR, "--prefix", prefix},
      {SHARDPLAN_CMAKE, "-S", SHARDPLAN_OUTSIDE_PROJECT, "-B", build, "-G",
       SHARDPLAN_GENERATOR, "-DCMAKE_PREFIX_PATH=" + prefix,
       std::string("-DCMAKE_CXX_COMPILER=") + SHARDPLAN_CXX,
       std::string("-DCMAKE_CXX_FLAGS=") + SHARDPLAN_CXX_FLAGS},
      {SHARDPLAN_CMAKE, "--build", build},
  };
  for (const std::vector<std::string>& step : steps) {
    const ProcessResult result = RunProcess(step);
    ASSERT_EQ(result.exit_code, 0) << result.out << result.err;
  }

  const auto server = ServerProcess::Start();
  ASSERT_TRUE(server.ok()) << server.status();
  const std::string& address = (*server)->address();

  const ProcessResult launcher = RunProcess({build + "/launcher", address});
  EXPECT_EQ(launcher.exit_code, 0) << launcher.err;
  EXPECT_EQ(launcher.out, "partial { reduce: SUM }\n");

  const ProcessResult cli =
      RunProcess({prefix + "/bin/shardplan", "info", "--server=" + address});
  EXPECT_EQ(cli.exit_code, 0) << cli.err;
  EXPECT_THAT(cli.out, testing::HasSubstr("max_batch_items"));
}

}  // namespace
}  // namespace shardplan
