"""The modules and names of the standard library that Windows lacks."""

import re

MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
NAMES = re.compile(
    r"os\.(fork|killpg|setsid|[gs]ete?[ug]id|[gs]etpg(id|rp)|f?chown|fchmod|mkfifo|uname|statvfs|sysconf|nice|wait\d?"
    r"|getloadavg|sched_\w+|pread|pwrite|lockf|sync|O_(NOFOLLOW|NONBLOCK|DIRECTORY|CLOEXEC))"
    r"|signal\.(SIG(KILL|HUP|ALRM|PIPE|CHLD|QUIT|STOP|USR\d)|alarm|setitimer|pause)|socket\.AF_UNIX"
)
