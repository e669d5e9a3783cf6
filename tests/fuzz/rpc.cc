#include "tests/fuzz/rpc.h"

#include <google/protobuf/stubs/common.h>
#include <google/protobuf/stubs/logging.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status_macros.h"
#include "tests/fuzz/mutator.h"
#include "tests/server/support/request_walk.h"

namespace shardplan::fuzz {
namespace {

// Keeps an execution short, and inputs flowing.
constexpr Limit kReplyLimit = {server::kMaxReplyBytes.name, 256 * server::kKiB};

const server::Environment& Environment() {
  static server::Metrics metrics(BuiltinRules());
  static const server::Environment kEnvironment = {BuiltinRules(), metrics};
  return kEnvironment;
}

// Ends `work` at its first poll, and if it got that far, runs it again.
absl::Status InterruptOnce(const Stop& stop,
                           absl::FunctionRef<absl::Status(const Stop&)> work) {
  bool interrupted = false;
  const absl::Status status = work(Stop([&interrupted] {
    interrupted = true;
    return absl::AbortedError("");
  }));
  return interrupted && !status.ok() ? work(stop) : status;
}

absl::Status WriteReply(server::Handler* handler, absl::string_view request,
                        const Stop& stop, std::string& bytes) {
  std::atomic<int64_t> total_bytes = 0;
  server::ReplyChunks head;
  server::Parts parts;
  RETURN_IF_ERROR(InterruptOnce(stop, [&](const Stop& attempt) {
    REQUIRE(head.empty());
    server::ReplyWriter writer(head, total_bytes, kReplyLimit);
    ASSIGN_OR_RETURN(parts, handler(Environment(), request, attempt, writer));
    return absl::OkStatus();
  }));
  std::vector<server::ReplyChunks> rest(parts.count);
  for (int part = parts.count - 1; part >= 0; --part) {
    RETURN_IF_ERROR(stop.Check());
    RETURN_IF_ERROR(InterruptOnce(stop, [&](const Stop& attempt) {
      server::ReplyWriter writer(rest[part], total_bytes, kReplyLimit);
      return parts.write(part, attempt, writer);
    }));
  }
  bytes = absl::StrJoin(head, "");
  for (const auto& chunks : rest) bytes += absl::StrJoin(chunks, "");
  return absl::OkStatus();
}

void CheckRefusal(const absl::Status& status) {
  // gRPC drops metadata past 8 KiB, and writes some bytes as three.
  constexpr size_t kMaxEncodedBytes = 7 * server::kKiB;
  const absl::string_view text = status.message();
  const size_t escaped = std::ranges::count_if(
      text, [](char c) { return !absl::ascii_isprint(c) || c == '%'; });
  REQUIRE(text.size() + 2 * escaped <= kMaxEncodedBytes);
  REQUIRE(google::protobuf::internal::IsStructurallyValidUTF8(
      text.data(), static_cast<int>(text.size())));
  REQUIRE(absl::StrContains(text, ": "));  // After the field at fault.
  REQUIRE(
      absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
      absl::IsFailedPrecondition(status) ||
      (absl::IsResourceExhausted(status) && absl::StrContains(text, "max_")));
}

const Rpc& Selected(absl::Span<const Rpc> rpcs, absl::string_view input) {
  return rpcs[static_cast<uint8_t>(input[0]) % rpcs.size()];
}

// Null if the request does not parse.
std::unique_ptr<Message> RequestOf(absl::Span<const Rpc> rpcs,
                                   absl::string_view input) {
  if (input.empty()) return nullptr;
  std::unique_ptr<Message> request(Selected(rpcs, input).request_type().New());
  if (!request->ParseFromString(std::string(input.substr(1)))) return nullptr;
  return request;
}

}  // namespace

absl::Status Call(server::Handler* handler, absl::string_view request,
                  Message& reply, int max_polls) {
  int polls = 0;
  const Stop stop([&polls, max_polls] {
    return ++polls > max_polls ? absl::CancelledError() : absl::OkStatus();
  });
  std::string bytes;
  absl::Status status = WriteReply(handler, request, stop, bytes);
  if (status.ok()) {
    REQUIRE(reply.ParseFromString(bytes));  // So its text is UTF-8, too.
  } else if (absl::IsCancelled(status)) {
    REQUIRE(polls > max_polls);
  } else {
    CheckRefusal(status);
  }
  return status;
}

bool RunRpc(absl::Span<const Rpc> rpcs, absl::string_view input) {
  const google::protobuf::LogSilencer silencer;
  return !input.empty() && Selected(rpcs, input).run(input.substr(1));
}

bool MutateRpc(absl::Span<const Rpc> rpcs, std::string& input,
               const Inspiration& inspiration) {
  const google::protobuf::LogSilencer silencer;
  const auto request = RequestOf(rpcs, input);
  const auto donor = RequestOf(rpcs, inspiration.other_input);
  if (request == nullptr || donor == nullptr) return false;
  MutateMessage(*request, *donor, inspiration);
  input = Seed(rpcs, *request);
  return true;
}

std::string Seed(absl::Span<const Rpc> rpcs, const Message& request) {
  const auto* const rpc = std::ranges::find_if(rpcs, [&](const Rpc& each) {
    return each.request_type().GetDescriptor() == request.GetDescriptor();
  });
  // As from a client, with maps in any order.
  return static_cast<char>(rpc - rpcs.begin()) + request.SerializeAsString();
}

std::string Bytes(const Message& message) {
  std::string bytes;
  server::Serialize(message, bytes);
  return bytes;
}

void ParseText(absl::string_view text, Message& message) {
  REQUIRE(google::protobuf::TextFormat::ParseFromString(std::string(text),
                                                        &message));
}

std::vector<std::pair<v1::InferSpmdRequest, v1::InferSpmdResponse>>
CallsOfEveryOp() {
  constexpr int kMaxSteps = 10'000;
  v1::ListRulesResponse catalog;
  REQUIRE(Call(server::HandleListRules, "", catalog).ok());
  std::vector<std::pair<v1::InferSpmdRequest, v1::InferSpmdResponse>> calls;
  for (const v1::ListRulesResponse::Rule& rule : catalog.rules()) {
    if (!rule.alias_of().empty()) continue;
    RequestWalk walk(rule, calls.size());
    for (int step = 0;; ++step) {
      REQUIRE(step < kMaxSteps);
      v1::InferSpmdRequest call = walk.request();
      // The walk's larger meshes would make every search slow.
      if (call.process_mesh().shape_size() > 2) {
        *call.mutable_process_mesh() =
            FromText<v1::ProcessMesh>("shape: [2, 2]");
        for (auto& tensor : *call.mutable_inputs()) tensor.clear_dist_attr();
        for (auto& tensor : *call.mutable_outputs()) tensor.clear_dist_attr();
      }
      v1::InferSpmdResponse answer;
      const absl::Status status =
          Call(server::HandleInferSpmd, Bytes(call), answer);
      if (status.ok()) {
        // Mutation would seldom guess the names of the other attributes.
        for (const auto& attr : rule.attrs()) {
          call.mutable_attrs()->mutable_fields()->insert(
              {attr.name(), attr.default_value()});
        }
        calls.emplace_back(std::move(call), std::move(answer));
        break;
      }
      v1::BatchInferSpmdResponse::Result refusal;
      refusal.mutable_error()->set_message(std::string(status.message()));
      walk.Step(refusal);
    }
  }
  return calls;
}

Texts RequestWords() {
  std::set<std::string> words = absl::StrSplit(AllDTypeNames(), ", ");
  words.insert({"inf", "-inf", "undefined", "...", "->", "é"});
  for (const Rule* rule : BuiltinRules().SortedByOp()) {
    words.insert(rule->op);
    for (const AttrSpec& attr : rule->attrs) {
      words.emplace(attr.name);
      for (const absl::string_view choice : attr.choices) words.emplace(choice);
    }
  }
  words.erase("");
  return {words.begin(), words.end()};
}

}  // namespace shardplan::fuzz
