#include "dry_run/meetings.h"

#include <algorithm>

namespace ppc::tools {

Meetings::Posted Meetings::Meet(const std::string& key, int index, int members, Post post) {
  std::vector<Meeting>& meetings = open_[key];
  auto meeting = std::ranges::partition_point(meetings, [&](const Meeting& each) {
    return index < std::ssize(each.payloads) && each.payloads[index];
  });
  if (meeting == meetings.end()) {
    meeting = meetings.insert(meeting, {std::make_shared<Result>(Result{.collective = true}),
                                        {post.rank, post.signature},
                                        std::vector<std::optional<std::string>>(members),
                                        members});
  }
  Posted posted{meeting->result};
  if (meeting->first.signature != post.signature || std::ssize(meeting->payloads) != members) {
    posted.mismatch = {meeting->first, std::move(post)};
    return posted;
  }
  meeting->payloads[index] = std::move(post.payload);
  if (--meeting->absent > 0) return posted;

  Header sizes = Header::array();
  std::string joined;
  for (const std::optional<std::string>& payload : meeting->payloads) {
    sizes.push_back(payload->size());
    joined += *payload;
  }
  posted.result->reply = MakeFrame({{"sizes", std::move(sizes)}, {"from", -1}}, joined);
  posted.completed = {posted.result};
  meetings.erase(meeting);
  if (meetings.empty()) open_.erase(key);
  return posted;
}

void Meetings::Deliver(End send, End receive, Posted& posted) {
  if (send.post.signature != receive.post.signature) {
    posted.mismatch = {std::move(send.post), std::move(receive.post)};
    return;
  }
  const std::string& payload = send.post.payload;
  send.result->reply = MakeFrame({{"sizes", Header::array()}, {"from", send.from}});
  receive.result->reply =
      MakeFrame({{"sizes", Header::array({payload.size()})}, {"from", send.from}}, payload);
  posted.completed = {std::move(send.result), std::move(receive.result)};
}

Meetings::Posted Meetings::Send(const std::string& channel, int from, Post post) {
  Posted posted{std::make_shared<Result>()};
  End send{posted.result, from, std::move(post)};
  auto& [sends, receives] = channels_[channel];
  const auto receive = std::ranges::find_if(
      receives, [&](const End& each) { return each.from < 0 || each.from == from; });
  if (receive == receives.end()) {
    sends.push_back(std::move(send));
    return posted;
  }
  Deliver(std::move(send), std::move(*receive), posted);
  receives.erase(receive);
  if (sends.empty() && receives.empty()) channels_.erase(channel);
  return posted;
}

Meetings::Posted Meetings::Receive(const std::string& channel, int from, Post post) {
  Posted posted{std::make_shared<Result>()};
  End receive{posted.result, from, std::move(post)};
  auto& [sends, receives] = channels_[channel];
  const auto send =
      std::ranges::find_if(sends, [&](const End& each) { return from < 0 || each.from == from; });
  if (send == sends.end()) {
    receives.push_back(std::move(receive));
    return posted;
  }
  Deliver(std::move(*send), std::move(receive), posted);
  sends.erase(send);
  if (sends.empty() && receives.empty()) channels_.erase(channel);
  return posted;
}

}  // namespace ppc::tools
