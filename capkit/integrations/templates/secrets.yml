        # Only the agent's own key has to exist. A fork's pull request gets none of these.
        env:
<% for name in secrets %>
          << name >>: ${{ secrets.<< name >> }}
<% endfor %>
