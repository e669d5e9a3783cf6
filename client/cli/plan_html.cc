#include "client/cli/plan_html.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/json.h"
#include "client/cli/plan_text.h"
#include "client/cli/report_template.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/gzip_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"

namespace shardplan::cli {
namespace {

std::string Gzip(const std::string& text) {
  namespace io = google::protobuf::io;
  std::string packed;
  io::StringOutputStream sink(&packed);
  io::GzipOutputStream::Options options;
  options.compression_level = 9;
  io::GzipOutputStream gzip(&sink, options);
  io::CodedOutputStream(&gzip).WriteString(text);
  gzip.Close();
  return packed;
}

std::string HexToBase64(absl::string_view hex) {
  return absl::Base64Escape(absl::HexStringToBytes(hex));
}

std::string Page(const std::string& data) {
  return absl::StrReplaceAll(
      kReportPage, {{"${style}", kReportStyle},
                    {"${style_hash}", HexToBase64(kReportStyleSha256)},
                    {"${script}", kReportScript},
                    {"${script_hash}", HexToBase64(kReportScriptSha256)},
                    {"${data}", absl::Base64Escape(Gzip(data))}});
}

}  // namespace

std::string FormatPlanHtml(const v1::PlanGraphRequest& request,
                           const v1::PlanGraphResponse& plan) {
  return Page(
      absl::StrCat(R"({"process_mesh":)", ToJson(request.process_mesh()),
                   R"(,"memory_budget_bytes":)", BudgetBytes(request, plan),
                   R"(,"plan":)", ToJson(plan), "}"));
}

std::string FormatJobHtml(v1::PlanJobRequest request, v1::PlanJobResponse job) {
  // These are large, and the page shows none of them.
  request.clear_model();
  for (auto& candidate : *job.mutable_candidates()) candidate.clear_request();
  if (job.has_free_plan()) job.mutable_free_plan()->clear_request();
  return Page(absl::StrCat(R"({"request":)", ToJson(request), R"(,"job":)",
                           ToJson(job), "}"));
}

}  // namespace shardplan::cli
