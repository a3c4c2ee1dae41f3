// How the standalone program writes the file that the user named, and loses nothing that was there.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>

#include "tensors.h"

namespace spotweld {

// Links and other spellings of a path count too.
inline void check_is_none_of(const std::string& output, const std::vector<std::string>& inputs) {
  std::error_code absent;
  for (const std::string& input : inputs)
    if (std::filesystem::is_regular_file(input, absent) && std::filesystem::equivalent(output, input, absent))
      throw Error(output + " would overwrite " + input + ", which this command reads");
}

inline bool write_all(int file, const std::string& content) {
  for (size_t done = 0; done < content.size();) {
    const ssize_t count = write(file, content.data() + done, content.size() - done);
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

// Gives a file the owner, group and mode of another, and so no further readers.
inline bool copy_access(const struct stat& old, int file) {
  const bool has_group = !fchown(file, old.st_uid, old.st_gid) || !fchown(file, -1, old.st_gid);
  return !fchmod(file, old.st_mode & (has_group ? 0777 : 0707));
}

// After a failure, `path` is as it was.
inline void save_file(const std::string& path, const std::string& content) {
  const auto failure = [&] { return Error("cannot write " + path + ": " + std::strerror(errno)); };
  std::signal(SIGXFSZ, SIG_IGN);  // so that the write fails, and is tidied up
  struct stat old;
  const bool exists = !stat(path.c_str(), &old);
  if (exists && !S_ISREG(old.st_mode)) {  // a pipe or a device
    const int file = open(path.c_str(), O_WRONLY);
    if (file < 0 || !write_all(file, content) || close(file)) throw failure();
    return;
  }
  if (exists ? access(path.c_str(), W_OK) : errno != ENOENT) throw failure();
  std::filesystem::path target = path;
  while (is_symlink(target)) target = target.parent_path() / read_symlink(target);
  const auto partial = target.parent_path() / (".spotweld-" + std::to_string(std::random_device()()) + ".part");
  const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL, exists ? 0600 : 0666);
  if (file < 0) throw failure();
  if (write_all(file, content) && (!exists || copy_access(old, file)) && !fsync(file) && !close(file) &&
      !std::rename(partial.c_str(), target.c_str()))
    return;
  const Error error = failure();
  unlink(partial.c_str());
  throw error;
}

}  // namespace spotweld
