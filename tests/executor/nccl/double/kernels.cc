#include "kernels.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <thread>

namespace ppc::nccl_double {
namespace {

using Bytes = std::vector<std::byte>;

constexpr std::array kNames = {"ncclSend",      "ncclRecv",      "ncclBroadcast",
                               "ncclAllGather", "ncclAllReduce", "ncclReduceScatter"};

// Each end waits to hear the other's size, so a send cannot end before its receive has started.
void RunMessage(const Operation& message, Links& links, Log& log) {
  const bool sends = message.kind == Operation::kSend;
  const size_t mine = sends ? message.input.size() : message.output.size();
  size_t theirs = 0;
  links.Write(message.peer, message.lane(), &mine, sizeof(mine));
  links.Read(message.peer, message.lane(), &theirs, sizeof(theirs));
  if (mine != theirs) {
    log.Fault(fmt::format("size mismatch: a send of {} bytes meets a receive of {} bytes",
                          sends ? mine : theirs, sends ? theirs : mine));
    links.HangUntilAborted();
  }
  if (sends) {
    links.Write(message.peer, message.lane(), message.input.data(), mine);
  } else {
    links.Read(message.peer, message.lane(), message.output.data(), mine);
  }
}

// Gives every member what all of them put in, in rank order, by way of member 0.
Bytes Gather(std::span<const std::byte> part, Links& links) {
  Bytes whole(part.size() * links.size());
  if (links.rank() != 0) {
    links.Write(0, Links::kCollective, part.data(), part.size());
    links.Read(0, Links::kCollective, whole.data(), whole.size());
    return whole;
  }
  std::ranges::copy(part, whole.begin());
  for (int peer = 1; peer < links.size(); ++peer) {
    links.Read(peer, Links::kCollective, whole.data() + peer * part.size(), part.size());
  }
  for (int peer = 1; peer < links.size(); ++peer) {
    links.Write(peer, Links::kCollective, whole.data(), whole.size());
  }
  return whole;
}

void RequireAgreement(const Operation& collective, Links& links, Log& log) {
  constexpr size_t kWidth = 96;
  std::string mine =
      fmt::format("{} of {} bytes of {}, root {}, {}", kNames.at(collective.kind),
                  collective.input.size(), c10::toString(collective.type), collective.peer,
                  collective.reduction == Reduction::kSum ? "sum" : "max");
  mine.resize(kWidth);
  const Bytes all = Gather(std::as_bytes(std::span(mine)), links);
  for (int member = 0; member < links.size(); ++member) {
    const auto* theirs = reinterpret_cast<const char*>(all.data()) + member * kWidth;
    if (std::strcmp(theirs, mine.c_str()) == 0) continue;
    log.Fault(fmt::format("collective mismatch: member {} runs {}, but member {} runs {}",
                          links.rank(), mine.c_str(), member, theirs));
    links.HangUntilAborted();
  }
}

template <typename T>
void Combine(std::span<std::byte> total, const std::byte* term, Reduction reduction) {
  auto* a = reinterpret_cast<T*>(total.data());
  const auto* b = reinterpret_cast<const T*>(term);
  for (size_t i = 0; i < total.size() / sizeof(T); ++i) {
    a[i] = reduction == Reduction::kSum ? static_cast<T>(a[i] + b[i]) : std::max(a[i], b[i]);
  }
}

// Reduces the bytes at `offset` of each member's input.
void Reduce(const Operation& collective, const Bytes& inputs, size_t offset) {
  static const std::map<c10::ScalarType, decltype(&Combine<float>)> kCombiners = {
      {c10::kFloat, Combine<float>},    {c10::kDouble, Combine<double>},
      {c10::kHalf, Combine<c10::Half>}, {c10::kBFloat16, Combine<c10::BFloat16>},
      {c10::kLong, Combine<int64_t>},   {c10::kInt, Combine<int32_t>},
      {c10::kChar, Combine<int8_t>},    {c10::kByte, Combine<uint8_t>}};
  std::memcpy(collective.output.data(), &inputs[offset], collective.output.size());
  const size_t stride = collective.input.size();
  for (size_t at = offset + stride; at < inputs.size(); at += stride) {
    kCombiners.at(collective.type)(collective.output, &inputs[at], collective.reduction);
  }
}

void RunCollective(const Operation& collective, Links& links, Log& log) {
  if (collective.input.empty()) return;
  RequireAgreement(collective, links, log);
  const Bytes inputs = Gather(collective.input, links);
  const std::span<std::byte> output = collective.output;
  switch (collective.kind) {
    case Operation::kAllReduce:
      return Reduce(collective, inputs, 0);
    case Operation::kReduceScatter:
      return Reduce(collective, inputs, links.rank() * output.size());
    default:  // The root of a gather is 0.
      std::copy_n(&inputs[collective.peer * collective.input.size()], output.size(), output.data());
  }
}

void RunInOrder(const std::vector<const Operation*>& operations, Links& links, Log& log) {
  try {
    for (const Operation* operation : operations) {
      (operation->is_message() ? RunMessage : RunCollective)(*operation, links, log);
    }
  } catch (const Links::Aborted&) {
    return;  // An aborted kernel just ends, and leaves its output as it is.
  }
}

}  // namespace

std::vector<Access> AccessesOf(std::span<const Operation> group) {
  std::vector<Access> accesses;
  for (const Operation& operation : group) {
    const char* name = kNames.at(operation.kind);
    accesses.push_back({operation.input.data(), operation.input.size(), false, name});
    accesses.push_back({operation.output.data(), operation.output.size(), true, name});
  }
  return accesses;
}

// Each peer and direction advances by itself.
void RunGroup(std::span<const Operation> group, Links& links, Log& log) {
  std::map<std::pair<int, Links::Lane>, std::vector<const Operation*>> channels;
  for (const Operation& operation : group) {
    const auto channel = operation.is_message() ? std::pair(operation.peer, operation.lane())
                                                : std::pair(0, Links::kCollective);
    channels[channel].push_back(&operation);
  }
  if (channels.size() == 1) return RunInOrder(channels.begin()->second, links, log);
  std::vector<std::jthread> threads;
  threads.reserve(channels.size());
  for (const auto& channel : channels) {
    threads.emplace_back([&] { RunInOrder(channel.second, links, log); });
  }
}

}  // namespace ppc::nccl_double
