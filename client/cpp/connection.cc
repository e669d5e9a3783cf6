#include "client/cpp/connection.h"

#include <algorithm>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/proxy.h"
#include "client/tls/pem_files.h"
#include "google/protobuf/empty.pb.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"

namespace shardplan {
namespace {

using ::google::protobuf::MessageLite;

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(100);
constexpr absl::Duration kMaxBackoff = absl::Seconds(5);
// No server reads more. It may hang up on the sender, who would then try again.
constexpr size_t kMaxRequestBytes = 68 << 20;

grpc::ChannelArguments ChannelSettings() {
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(
      R"({"loadBalancingConfig": [{"round_robin": {}}]})");
  // Sizes are the server's to limit. By default gRPC refuses replies over
  // 4 MiB.
  arguments.SetMaxReceiveMessageSize(-1);
  // A retry helps only if the channel has tried to reconnect since the last
  // one. The default wait starts at 1 s and grows to 2 minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // A name is looked up again when a connection ends, but by default only
  // every 30 s. A rollout can replace every replica sooner.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Only pings show that a server has frozen or vanished in the middle of a
  // long call.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(
    const std::string& target, const std::optional<TlsOptions>& tls) {
  grpc::ChannelArguments arguments = ChannelSettings();
  if (IsDirect(target)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto credentials = grpc::InsecureChannelCredentials();
  if (tls.has_value()) {
    const absl::StatusOr<tls::Pems> pems = tls::ReadPems(
        {"tls.ca_file", tls->ca_file}, {"tls.cert_file", tls->cert_file},
        {"tls.key_file", tls->key_file});
    if (!pems.ok()) return pems.status();
    credentials = grpc::SslCredentials({.pem_root_certs = pems->authorities,
                                        .pem_private_key = pems->key,
                                        .pem_cert_chain = pems->chain});
    if (tls->server_name == "") {
      return absl::InvalidArgumentError(
          "tls.server_name: got '', but needs a host name");
    }
    if (tls->server_name.has_value()) {
      arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, *tls->server_name);
    }
  }
  auto channel = grpc::CreateCustomChannel(target, credentials, arguments);
  // Any usable channel starts idle.
  if (channel->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_IDLE) {
    return absl::InvalidArgumentError(
        absl::StrCat("target: got '", target,
                     "', but needs HOST:PORT or a gRPC target name"));
  }
  return channel;
}

// What to check when no connection is made. A refused handshake can look like
// any hang-up.
std::string Advice(const std::string& target, const ClientOptions& options) {
  const std::string proxy = ProxyAdvice(target);
  if (!options.tls.has_value()) {
    return proxy.empty()
               ? "If the server is up and uses TLS, so must this client"
               : proxy;
  }
  return absl::StrCat(
      proxy, proxy.empty() ? "" : ". ",
      "If the server is up, check that it uses TLS, that its certificate is "
      "trusted here and bears its name, and that it trusts this client's "
      "certificate if it asks for one");
}

// Maps are by default written in an order that differs between processes.
absl::StatusOr<grpc::ByteBuffer> SerializeDeterministically(
    const MessageLite& request) {
  const size_t size = request.ByteSizeLong();
  if (size > kMaxRequestBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "request: got ", size, " bytes, but no server reads more than ",
        kMaxRequestBytes));
  }
  const grpc::Slice bytes(size);
  google::protobuf::io::ArrayOutputStream array(
      const_cast<uint8_t*>(bytes.begin()), static_cast<int>(size));
  google::protobuf::io::CodedOutputStream stream(&array);
  stream.SetSerializationDeterministic(true);
  request.SerializeWithCachedSizes(&stream);
  stream.Trim();
  return grpc::ByteBuffer(&bytes, 1);
}

absl::Status CallOnce(const std::shared_ptr<grpc::Channel>& channel,
                      const std::string& method,
                      const grpc::ByteBuffer& request, absl::Time deadline,
                      MessageLite& response, bool wait_for_ready = false) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  context.set_wait_for_ready(wait_for_ready);
  grpc::GenericStub stub(channel);
  const auto call = stub.PrepareUnaryCall(&context, method, request, &queue);
  call->StartCall();
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->Finish(&reply, &status, /*tag=*/&status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (status.ok()) {
    status =
        grpc::SerializationTraits<MessageLite>::Deserialize(&reply, &response);
  }
  // The two libraries number their codes alike.
  return {static_cast<absl::StatusCode>(status.error_code()),
          status.error_message()};
}

// A server that is stopping cancels the calls that it will not finish.
bool IsRetried(const absl::Status& status) {
  if (absl::IsResourceExhausted(status)) {
    // How gRPC reports a call that the server reset because its buffers were
    // full. That says nothing of the request.
    return absl::StrContains(status.message(), "RST_STREAM with error code 11");
  }
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

absl::Duration RandomUpTo(absl::Duration most) {
  std::random_device entropy;
  return most * std::uniform_real_distribution<double>()(entropy);
}

}  // namespace

Connection::Connection(const std::string& target, const ClientOptions& options)
    : target_(target),
      options_(options),
      channel_(OpenChannel(target, options.tls)) {}

// The service is stateless, so every call is safe to repeat. gRPC's own retry
// policy ends after five attempts, which is too few to outlast an overload.
absl::Status Connection::Call(const std::string& method,
                              const MessageLite& request,
                              absl::Duration timeout,
                              MessageLite& response) const {
  if (!channel_.ok()) return channel_.status();
  const absl::Time deadline = absl::Now() + timeout;
  const auto bytes = SerializeDeterministically(request);
  if (!bytes.ok()) return bytes.status();

  for (absl::Duration backoff = kFirstBackoff;;
       backoff = std::min(2 * backoff, kMaxBackoff)) {
    absl::Status status =
        CallOnce(*channel_, method, *bytes, deadline, response);
    if (status.ok()) has_reached_server_ = true;
    if (!IsRetried(status)) return status;
    if (absl::Status reached = WaitForServer(deadline, status); !reached.ok()) {
      return reached;
    }
    const absl::Duration pause = RandomUpTo(backoff);
    if (absl::Now() + pause >= deadline) return status;
    absl::SleepFor(pause);
  }
}

absl::Status Connection::WaitForServer(absl::Time deadline,
                                       const absl::Status& failure) const {
  const bool is_lost = has_reached_server_;
  const absl::Duration patience =
      is_lost ? options_.reconnect_timeout : options_.connect_timeout;
  const absl::Time end = std::min(deadline, absl::Now() + patience);
  // Any answer to a health check shows a connection. The channel's state does
  // not, since it stays READY for a moment after its calls have failed.
  const grpc::Slice nothing;
  google::protobuf::Empty answer;
  if (!absl::IsDeadlineExceeded(CallOnce(*channel_,
                                         "/grpc.health.v1.Health/Check",
                                         grpc::ByteBuffer(&nothing, 1), end,
                                         answer, /*wait_for_ready=*/true))) {
    has_reached_server_ = true;
    return absl::OkStatus();
  }
  if (is_lost && end == deadline) return failure;
  const std::string cause =
      is_lost ? absl::StrCat("The server at ", target_,
                             " stopped answering, and was not back within ",
                             absl::FormatDuration(patience))
              : Advice(target_, options_);
  return absl::UnavailableError(absl::StrCat(failure.message(), ". ", cause));
}

}  // namespace shardplan
