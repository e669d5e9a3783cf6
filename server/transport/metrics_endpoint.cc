#include "server/transport/metrics_endpoint.h"

#include <civetweb.h>

#include <string>
#include <utility>

namespace shardplan::server {
namespace {

constexpr char kMetricsPath[] = "/metrics$";

int ServeMetrics(mg_connection* connection, void* metrics) {
  constexpr int kHttpOk = 200;
  const std::string text = static_cast<const Metrics*>(metrics)->Render();
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8",
                  std::ssize(text));
  mg_write(connection, text.data(), text.size());
  return kHttpOk;
}

// Waits for scrapes in progress. mg_stop would also wait, for up to 2 s, until
// an idle thread next wakes; so the threads are left to end with the process.
void StopServingMetrics(mg_context* context) {
  mg_set_request_handler(context, kMetricsPath, nullptr, nullptr);
}

}  // namespace

MetricsEndpoint::MetricsEndpoint(mg_context* context, Address address)
    : context_(context, StopServingMetrics), address_(std::move(address)) {}

absl::StatusOr<MetricsEndpoint> MetricsEndpoint::Start(const Address& address,
                                                       Metrics& metrics) {
  // A plus makes [::] take IPv4 too, as it does for gRPC.
  const std::string ports = address.host == "[::]"
                                ? absl::StrCat("+", address.port)
                                : address.ToString();
  const char* options[] = {
      "listening_ports",    ports.c_str(), "num_threads", "4",
      "request_timeout_ms", "5000",        nullptr};
  mg_init_library(MG_FEATURES_DEFAULT);
  mg_context* context = mg_start(nullptr, nullptr, options);
  if (context == nullptr) return CannotListen("--metrics_listen", address);
  mg_set_request_handler(context, kMetricsPath, ServeMetrics, &metrics);
  mg_server_port bound;
  mg_get_server_ports(context, 1, &bound);
  return MetricsEndpoint(context, {address.host, bound.port});
}

}  // namespace shardplan::server
